//! Names, the start-up line and lack of memory, on hardware that the tests describe.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::ensure;
use fulmen::accelerators::Accelerators;
use fulmen::callbacks::BatchSizeFinder;
use fulmen::prelude::*;
use fulmen::{Accelerator, Catalog, Error, Inventory, Processor, Seat, TrainerBuilder};

use crate::support::{Script, assert_fails, assert_refused, diagnostics, numbers, quiet, script, steady};

const FULL: &str = "the card is full";

/// It has any inventory, and computes on the CPU.
#[derive(Clone)]
struct Card {
    inventory: Inventory,
    openings: Arc<AtomicUsize>,
}

fn card(inventory: Inventory) -> Card {
    Card { inventory, openings: Arc::default() }
}

impl Accelerator for Card {
    fn name(&self) -> &str {
        "card"
    }

    fn inventory(&self) -> Inventory {
        self.inventory
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        self.openings.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(self.clone()))
    }
}

impl Processor for Card {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        error.to_string().contains(FULL)
    }
}

struct Machine(Accelerators);

impl Catalog for Machine {
    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>, Error> {
        self.0.named(name)
    }

    fn announce(&self, accelerator: &dyn Accelerator, devices: usize) {
        self.0.announce(accelerator, devices);
    }
}

fn machine_with(card: &Card) -> TrainerBuilder {
    let machine = Machine(Accelerators::new([Arc::new(card.clone()) as _]));
    TrainerBuilder::new(machine).devices(1).enable_checkpointing(false)
}

/// The accelerator that `name` resolves to, and what building the trainer says.
fn choose(inventory: Inventory, name: &str) -> (String, String) {
    let (trainer, said) = diagnostics(|| machine_with(&card(inventory)).accelerator(name).build().unwrap());
    (trainer.options().accelerator.clone(), said)
}

#[test]
fn a_gpu_is_chosen_by_auto_by_gpu_and_by_name() {
    for name in ["auto", "gpu", "card"] {
        let (chosen, said) = choose(Inventory::Devices(2), name);
        assert_eq!((chosen.as_str(), said.lines().count()), ("card", 1), "{said}");
        assert!(
            said.contains("available: cpu (") && said.ends_with("card (2 GPUs); using 1 device of card\n"),
            "{said}"
        );
    }
}

#[test]
fn an_idle_gpu_gets_one_warning_when_the_trainer_is_built() {
    let (trainer, said) =
        diagnostics(|| machine_with(&card(Inventory::Devices(1))).accelerator("cpu").max_steps(1).build());
    let warnings: Vec<_> = said.lines().filter(|line| line.contains("WARN")).collect();
    assert!(matches!(warnings[..], [one] if one.contains("GPU available but not used")), "{said}");
    let (_, said) = diagnostics(|| trainer.unwrap().fit(steady(), numbers(2)).unwrap());
    assert!(!said.contains("GPU"), "{said}");
}

#[test]
fn a_software_adapter_is_used_only_by_name() {
    let (chosen, said) = choose(Inventory::Cores(4), "auto");
    assert!(chosen == "cpu" && said.contains("card (software adapter)") && !said.contains("WARN"), "{said}");
    let (chosen, said) = choose(Inventory::Cores(4), "card");
    assert!(chosen == "card" && said.contains("using 1 device of card, in software on the CPU"), "{said}");
    let gpu = machine_with(&card(Inventory::Cores(4))).accelerator("gpu");
    assert_refused(gpu.build(), &["finds no GPU", "`card` for its software adapter"]);
}

#[test]
fn without_a_driver_only_auto_gives_the_cpu() {
    let (chosen, said) = choose(Inventory::Devices(0), "auto");
    assert!(chosen == "cpu" && !said.contains("card") && !said.contains("WARN"), "{said}");
    for name in ["gpu", "card"] {
        assert_refused(
            machine_with(&card(Inventory::Devices(0))).accelerator(name).build(),
            &[name, "driver"],
        );
    }
}

#[test]
fn a_name_that_is_not_compiled_in_says_where_it_is_to_be_had() {
    let named = |name| Accelerators::new([]).named(name);
    for name in ["gpu", "wgpu"] {
        assert_refused(named(name), &[name, "the `wgpu` feature"]);
    }
    assert_refused(named("cuda"), &["the `cuda` feature"]);
    for (name, feature) in [("tpu", "tpu"), ("xla", "tpu"), ("ipu", "ipu"), ("ipu-sim", "ipu")] {
        assert_refused(named(name), &[name, &format!("the `{feature}` feature")]);
    }
    assert_refused(named("cpuu"), &["`cpuu`", "did you mean `cpu`?"]);
}

#[test]
fn a_fast_dev_run_opens_the_gpu_once_and_runs_one_batch() -> Result<()> {
    let card = card(Inventory::Devices(2));
    let builder = machine_with(&card).accelerator("gpu").fast_dev_run(1);
    let mut trainer = builder.enable_model_summary(false).enable_progress_bar(false).build()?;
    assert_eq!(card.openings.load(Ordering::SeqCst), 0);
    let fitted = trainer.fit(steady(), numbers(8).batch_size(2))?;
    assert_eq!((card.openings.load(Ordering::SeqCst), fitted.task.slices()), (1, vec![vec![0, 1]]));
    Ok(())
}

fn on_a_card() -> TrainerBuilder {
    quiet().custom_accelerator(card(Inventory::Devices(1))).max_steps(1)
}

/// Its gradient is the mean of its items.
fn with_room_for(items: usize) -> Script {
    script(move |pair, batch, _| {
        ensure!(batch.len() <= items, FULL);
        Ok(pair.slope(batch.iter().sum::<usize>() as f32 / batch.len() as f32).into())
    })
}

#[test]
fn the_advice_on_running_out_of_memory_keeps_the_global_batch() -> Result<()> {
    let fit = |builder: TrainerBuilder| builder.build()?.fit(with_room_for(4), numbers(64));
    let advice = "batch_size = 4 with accumulate_grad_batches = 6 keeps the global batch of 24";
    assert_fails(fit(on_a_card().batch_size(8).accumulate_grad_batches(3)), &[advice, FULL]);
    assert_fails(fit(on_a_card().global_batch_size(24).accumulate_grad_batches(3)), &[advice]);
    assert!(
        (fit(on_a_card().batch_size(4).accumulate_grad_batches(6))?.model.values()[0] + 11.5).abs() < 1e-5
    );

    assert_fails(fit(on_a_card().batch_size(9)), &["batch_size = 4 with global_batch_size = 9 keeps"]);
    assert!((fit(on_a_card().batch_size(4).global_batch_size(9))?.model.values()[0] + 4.0).abs() < 1e-5);
    assert_fails(on_a_card().build()?.fit(with_room_for(0), numbers(4)), &["shrink the model"]);
    Ok(())
}

#[test]
fn the_finder_stops_at_the_memory_the_data_or_its_own_limit() -> Result<()> {
    let trainer = on_a_card().global_batch_size(6).accumulate_grad_batches(2).build()?;
    let find = |finder: BatchSizeFinder, room| {
        finder.run(&trainer, || with_room_for(room), numbers(50).drop_last(true))
    };
    for room in [1, 2, 16, 21, 49] {
        assert_eq!(find(BatchSizeFinder::new(), room)?, room);
    }
    assert_eq!(find(BatchSizeFinder::new(), 1000)?, 50);
    assert_eq!(find(BatchSizeFinder::new().largest(10), 1000)?, 10);
    assert!(matches!(find(BatchSizeFinder::new(), 0), Err(Error::OutOfMemory { .. })));
    assert_refused(find(BatchSizeFinder::new().largest(0), 9), &["largest = 0"]);
    assert_refused(find(BatchSizeFinder::new().steps(1), 9), &["steps = 1"]);
    Ok(())
}

#[test]
fn the_finder_does_not_take_another_failure_for_lack_of_memory() -> Result<()> {
    let task = || {
        script(|pair, batch, _| {
            ensure!(batch.len() < 4, "the shapes differ");
            Ok(pair.slope(1.0).into())
        })
    };
    let outcome = BatchSizeFinder::new().run(&on_a_card().build()?, task, numbers(50));
    assert!(matches!(assert_fails(outcome, &["the shapes differ"]), Error::Step { .. }));
    Ok(())
}
