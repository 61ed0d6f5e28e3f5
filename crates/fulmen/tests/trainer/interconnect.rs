//! Sums through an accelerator's interconnect, with one that the tests supply on the CPU.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use fulmen::accelerators::Cpu;
use fulmen::prelude::*;
use fulmen::strategies::Parallel;
use fulmen::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat, Strategy, TrainerBuilder};

use crate::support::noisy::{self, Net, assert_close, features, values};
use crate::support::{Script, assert_fails, numbers, quiet, script, steady};

/// The CPU with an interconnect.
#[derive(Clone, Default)]
struct Linked {
    fault: Option<Fault>,
    /// For each connection: the devices' indices, the processes and the timeout.
    connections: Arc<Mutex<Vec<Connection>>>,
    sums: Arc<Mutex<usize>>,
}

type Connection = (Vec<usize>, usize, Duration);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Connecting,
    SummingOnRank(usize),
}

struct Link(Linked, Peers);

impl Accelerator for Linked {
    fn name(&self) -> &str {
        "linked"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(4)
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        Cpu.open(seat)
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        ensure!(self.fault != Some(Fault::Connecting), "there is no cable");
        let indices = peers.seats.iter().map(|seat| seat.index).collect();
        self.connections.lock().unwrap().push((indices, peers.world_size, peers.timeout));
        Ok(Some(Box::new(Link(self.clone(), peers))))
    }
}

impl Interconnect for Link {
    fn all_reduce(&self, lists: &mut [Vec<Tensor<1>>]) -> Result<()> {
        let Self(linked, peers) = self;
        ensure!(linked.fault != Some(Fault::SummingOnRank(peers.place.rank)), "the cable is loose");
        assert_eq!(lists.len(), peers.seats.len());
        assert!(lists.iter().all(|list| list.len() == lists[0].len()));
        *linked.sums.lock().unwrap() += 1;
        for index in 0..lists[0].len() {
            let own = lists.iter().map(|list| list[index].clone()).reduce(Tensor::add).unwrap();
            let (device, own) = (own.device(), own.try_into_vec_as::<f32>()?);
            let read = |bytes: &Vec<u8>| {
                Tensor::<1>::from_floats(&serde_json::from_slice::<Vec<f32>>(bytes).unwrap()[..], &device)
            };
            let sum = peers.all_gather(&serde_json::to_vec(&own)?)?.iter().map(read).reduce(Tensor::add);
            lists.iter_mut().for_each(|list| list[index] = sum.clone().unwrap());
        }
        Ok(())
    }

    fn reduce(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.all_reduce(std::slice::from_mut(tensors))?;
        tensors.retain(|_| self.1.place.rank == root);
        Ok(())
    }

    fn broadcast(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        if self.1.place.rank != root {
            *tensors = tensors.iter().map(Tensor::zeros_like).collect();
        }
        self.all_reduce(std::slice::from_mut(tensors))
    }
}

fn on(linked: &Linked, strategy: &str, devices: usize) -> TrainerBuilder {
    quiet().custom_accelerator(linked.clone()).strategy(strategy).devices(devices).max_epochs(1)
}

/// The last of its four steps has one item, which leaves every other device idle.
fn assert_trains_as_one_device(strategy: &str, nodes: usize, devices: usize) -> Result<()> {
    let fit = |builder: TrainerBuilder| -> Result<_> {
        let task = Script::new(
            |device| burn::nn::LinearConfig::new(2, 1).init(device),
            |linear, batch, step| {
                let (x, y) = features(&batch, step.device());
                Ok((linear.forward(x) - y).square().mean().into())
            },
        );
        let task = task.optimized(|| Optimization::sgd(0.1).momentum(0.9));
        Ok(values(&builder.global_batch_size(7).build()?.fit(task, numbers(22))?.model))
    };
    let linked = Linked::default();
    let together = fit(on(&linked, strategy, devices).num_nodes(nodes))?;
    assert_eq!(*linked.sums.lock().unwrap(), 4);
    assert_close(&together, &fit(quiet().max_epochs(1))?);
    Ok(())
}

#[test]
fn dp_over_an_interconnect_gives_the_weights_of_one_device() -> Result<()> {
    assert_trains_as_one_device("dp", 1, 3)
}

#[test]
fn ddp_over_an_interconnect_gives_the_weights_of_one_device() -> Result<()> {
    assert_trains_as_one_device("ddp", 1, 2)
}

#[test]
fn ddp2_over_an_interconnect_gives_the_weights_of_one_device() -> Result<()> {
    assert_trains_as_one_device("ddp2", 2, 2)
}

#[test]
fn batch_norm_statistics_meet_as_they_do_through_the_host() -> Result<()> {
    let fit = |builder: TrainerBuilder| -> Result<Net> {
        Ok(builder.num_nodes(2).global_batch_size(11).build()?.fit(noisy::task(), noisy::data())?.model)
    };
    let through_the_host = fit(quiet().strategy("ddp2").devices(2).max_epochs(1))?;
    assert_close(&values(&fit(on(&Linked::default(), "ddp2", 2))?), &values(&through_the_host));
    Ok(())
}

#[test]
fn sharded_over_an_interconnect_equals_sharded_through_the_host() -> Result<()> {
    let fit = |builder: TrainerBuilder| -> Result<_> {
        Ok(values(&builder.gradient_clip_val(0.1).build()?.fit(noisy::task(), noisy::data())?.model))
    };
    let linked = Linked::default();
    assert_eq!(fit(on(&linked, "sharded", 2))?, fit(quiet().strategy("sharded").devices(2).max_epochs(1))?);
    // In each of two steps: the buffers, the norm, and there and back for each of two owners.
    assert_eq!(*linked.sums.lock().unwrap(), 2 * 6);
    Ok(())
}

#[test]
fn fsdp_and_buckets_over_an_interconnect_equal_those_through_the_host() -> Result<()> {
    for strategy in ["fsdp", "ddp"] {
        let linked = Linked::default();
        let fit = |builder: TrainerBuilder| -> Result<_> {
            let mut trainer = builder.bucket_cap_mb(1e-6).gradient_clip_val(0.1).build()?;
            let model = trainer.fit(noisy::task(), noisy::data())?.model;
            Ok((values(&model), trainer.validate(noisy::task(), &model, noisy::data())?["val_loss"]))
        };
        assert_eq!(fit(on(&linked, strategy, 2))?, fit(quiet().strategy(strategy).devices(2).max_epochs(1))?);
        assert!(*linked.sums.lock().unwrap() > 2 * 4, "each step has several buckets");
        // Validation gathers the weights too.
        assert_eq!(linked.connections.lock().unwrap().len(), if strategy == "fsdp" { 2 } else { 1 });
    }
    Ok(())
}

#[test]
fn a_gradient_that_only_a_later_device_has_counts_and_a_skipped_step_sums_nothing() -> Result<()> {
    let task = script(|pair, batch, _| {
        Ok(match batch[0] {
            0 => pair.slope(1.0).into(),
            1 => (pair.b.val() * 4.0).into(),
            _ => Loss::skip(),
        })
    });
    let linked = Linked::default();
    let fitted = on(&linked, "dp", 2).batch_size(2).build()?.fit(task, numbers(4))?;
    assert_eq!((fitted.model.values(), *linked.sums.lock().unwrap()), ([-0.5, -2.0], 1));
    Ok(())
}

#[test]
fn only_a_fit_on_several_devices_connects() -> Result<()> {
    let (linked, timeout) = (Linked::default(), Duration::from_secs(7));
    on(&linked, "dp", 1).build()?.fit(steady(), numbers(2))?;
    let mut trainer = on(&linked, "dp", 2).devices(vec![3, 1]).collective_timeout(timeout).build()?;
    let fitted = trainer.fit(steady(), numbers(2))?;
    trainer.validate(steady(), &fitted.model, numbers(2))?;
    assert_eq!(*linked.connections.lock().unwrap(), [(vec![3, 1], 1, timeout)]);
    Ok(())
}

#[test]
fn a_failing_interconnect_is_a_named_error() -> Result<()> {
    for (fault, message) in [
        (Fault::Connecting, "cannot connect the devices: there is no cable"),
        (Fault::SummingOnRank(0), "cannot sum the gradients over the devices: the cable is loose"),
    ] {
        let linked = Linked { fault: Some(fault), ..Linked::default() };
        let outcome = on(&linked, "dp", 2).build()?.fit(steady(), numbers(2));
        assert!(matches!(assert_fails(outcome, &[message]), Error::Distributed(_)));
    }
    Ok(())
}

#[test]
fn a_rank_whose_interconnect_fails_ends_the_others_sum() -> Result<()> {
    let linked = Linked { fault: Some(Fault::SummingOnRank(1)), ..Linked::default() };
    assert_fails(on(&linked, "ddp", 2).build()?.fit(steady(), numbers(2)), &["the cable is loose"]);
    Ok(())
}

/// Halves what each rank adds to a sum, and notes the elements in each of its tensor collectives.
struct Halving(Parallel, Arc<Mutex<Vec<(&'static str, usize)>>>);

impl Halving {
    fn note(&self, collective: &'static str, tensors: &[Tensor<1>]) {
        self.1.lock().unwrap().push((collective, tensors.iter().map(|tensor| tensor.dims()[0]).sum()));
    }
}

impl Strategy for Halving {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn inner(&self) -> Option<&dyn Strategy> {
        Some(&self.0)
    }

    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.note("all_reduce", tensors);
        *tensors = tensors.drain(..).map(|tensor| tensor / 2.0).collect();
        let _held = self.1.lock();
        self.0.all_reduce(tensors)
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        ensure!(self.1.try_lock().is_ok(), "called from within `all_reduce`, where a lock would deadlock");
        self.0.all_gather(bytes)
    }

    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.note("reduce_scatter", &parts.concat());
        self.0.reduce_scatter(parts)
    }

    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.note("all_gather_parts", &parts.concat());
        self.0.all_gather_parts(parts)
    }
}

fn assert_a_wrapper_sees_what_it_sees_on_the_host(strategy: &str, nodes: usize, sums: usize) -> Result<()> {
    let fit = |builder: TrainerBuilder| -> Result<_> {
        let calls = Arc::default();
        let builder = builder.custom_strategy(Halving(Parallel::named(strategy)?, Arc::clone(&calls)));
        let builder = builder.num_nodes(nodes).global_batch_size(12).gradient_clip_val(0.1);
        let weights = values(&builder.build()?.fit(noisy::task(), noisy::data())?.model);
        Ok((weights, calls.lock().unwrap().clone()))
    };
    let linked = Linked::default();
    let (weights, calls) = fit(on(&linked, strategy, 2))?;
    let (host_weights, host_calls) = fit(quiet().devices(2).max_epochs(1))?;
    assert!(!calls.is_empty());
    assert_eq!(calls, host_calls);
    assert_close(&weights, &host_weights);
    assert_eq!(*linked.sums.lock().unwrap(), sums, "the tensors must still go through the interconnect");
    Ok(())
}

#[test]
fn a_wrapper_of_ddp_sees_every_sum_that_goes_over_an_interconnect() -> Result<()> {
    assert_a_wrapper_sees_what_it_sees_on_the_host("ddp", 1, 2)
}

#[test]
fn a_wrapper_of_ddp2_sees_the_sum_of_all_of_its_devices() -> Result<()> {
    assert_a_wrapper_sees_what_it_sees_on_the_host("ddp2", 2, 2)
}

#[test]
fn a_wrapper_of_fsdp_sees_the_weights_and_the_gradients() -> Result<()> {
    let calls = Arc::default();
    let builder = quiet().custom_strategy(Halving(Parallel::named("fsdp")?, Arc::clone(&calls))).devices(2);
    let fitted = builder.max_steps(1).gather_model(true).build()?.fit(steady(), numbers(2))?;
    assert_eq!(fitted.model.values(), [-1.0, 0.0]);
    assert_eq!(
        *calls.lock().unwrap(),
        [("all_gather_parts", 2), ("reduce_scatter", 1), ("all_gather_parts", 2)]
    );
    Ok(())
}

#[test]
fn a_wrapper_of_sharded_sees_every_collective_that_goes_over_an_interconnect() -> Result<()> {
    assert_a_wrapper_sees_what_it_sees_on_the_host("sharded", 1, 2 * 6)
}
