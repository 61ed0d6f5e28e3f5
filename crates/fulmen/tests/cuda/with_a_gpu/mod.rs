//! What one GPU can show.

mod memory;
mod resume;
mod strategies;
mod tf32;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fulmen::accelerators::{Cuda, MemoryProfile};
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat, TrainerBuilder};

use crate::devices::learning::it_learns_and_the_cpu_goes_on;
use crate::support::{Pair, diagnostics, numbers, quiet, steady};
use crate::{assert_sums_through_the_host, replay, stats_of, trainer};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_is_available_and_an_idle_gpu_gets_one_warning() {
    assert!(Cuda::is_available());
    let (_, said) = diagnostics(|| quiet().accelerator("cpu").build().unwrap());
    assert_eq!(said.matches("GPU available but not used").count(), 1, "{said}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn trajectories_match_pytorch() -> Result<()> {
    replay::replay(TrainerBuilder::batch_size)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn it_learns_in_f32_and_in_f16() -> Result<()> {
    [Precision::True32, Precision::Mixed16].into_iter().try_for_each(it_learns_and_the_cpu_goes_on)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_allocator_reports_its_figures_and_their_peaks() -> Result<()> {
    let stats = stats_of(Cuda::default())?;
    for name in ["allocations", "used_bytes", "reserved_bytes", "padding_bytes"] {
        assert!(stats[name] <= stats[&format!("sampled_peak_{name}")], "{name} in {stats:?}");
    }
    assert!(stats["allocations"] > 0.0, "{stats:?}");
    assert!(0.0 < stats["used_bytes"] && stats["used_bytes"] <= stats["reserved_bytes"], "{stats:?}");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_card_reports_its_load_and_memory() -> Result<()> {
    let stats = stats_of(Cuda::default())?;
    assert!(stats["memory.used"] > 0.0 && stats["memory.free"] > 0.0, "{stats:?}");
    for name in ["utilization.gpu", "utilization.memory"] {
        assert!((0.0..=100.0).contains(&stats[name]), "{name} in {stats:?}");
    }
    assert!(stats.get("temperature.gpu").is_none_or(|celsius| (1.0..120.0).contains(celsius)), "{stats:?}");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_memory_profile_gives_the_extremes_or_each_gpu() -> Result<()> {
    let extremes = stats_of(Cuda::default().memory_profile(MemoryProfile::MinMax))?;
    let (least, most) = (extremes["memory.used.min"], extremes["memory.used.max"]);
    assert!(0.0 < least && least <= most, "{extremes:?}");
    let all = stats_of(Cuda::default().memory_profile(MemoryProfile::All))?;
    let gpus = all.keys().filter(|name| name.starts_with("memory.used.gpu")).count();
    assert_eq!(Inventory::Devices(gpus), Cuda::default().inventory(), "{all:?}");
    assert!(all["memory.used.gpu0"] > 0.0, "{all:?}");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_fast_dev_run_opens_the_gpu_once_and_runs_one_batch() -> Result<()> {
    struct Counted(Arc<AtomicUsize>);

    impl Accelerator for Counted {
        fn name(&self) -> &str {
            "counted"
        }

        fn inventory(&self) -> Inventory {
            Cuda::default().inventory()
        }

        fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
            self.0.fetch_add(1, Ordering::SeqCst);
            Cuda::default().open(seat)
        }
    }

    assert_eq!(quiet().accelerator("gpu").devices(1).build()?.options().accelerator, "cuda");
    let openings = Arc::default();
    let builder = trainer().custom_accelerator(Counted(Arc::clone(&openings))).fast_dev_run(1);
    let fitted = builder.build()?.fit(steady(), numbers(8).batch_size(2))?;
    assert_eq!((openings.load(Ordering::SeqCst), fitted.task.slices()), (1, vec![vec![0, 1]]));
    assert_eq!(fitted.model.a.val().device().without_autodiff(), Device::cuda(0));
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn batches_that_workers_upload_reach_the_step() -> Result<()> {
    struct Uploaded;

    impl Task for Uploaded {
        type Model = Pair;
        type Batch = Tensor<1>;

        fn configure_model(&self, device: &Device) -> Result<Pair> {
            steady().configure_model(device)
        }

        fn configure_optimizers(&self, _: &Pair, _: &Plan) -> Result<Optimization> {
            Ok(Optimization::sgd(1.0))
        }

        fn training_step(&self, pair: &Pair, batch: Tensor<1>, _: &mut Step) -> Result<Loss> {
            Ok((pair.a.val() * batch.sum()).into())
        }
    }

    let items = Source::items((0..64u8).map(f32::from).collect());
    let loader = items.collate(|items: Vec<f32>, device| Tensor::<1>::from_floats(&items[..], device));
    let fitted = trainer().max_epochs(1).build()?.fit(Uploaded, loader.batch_size(4).num_workers(2))?;
    assert_eq!(fitted.model.values(), [-2016.0, 0.0]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn ranks_that_share_a_gpu_sum_through_the_host() -> Result<()> {
    // The obstacle is the shared GPU where NCCL is installed, and otherwise NCCL's absence.
    assert_sums_through_the_host(trainer().strategy("ddp").num_nodes(2), "rank")
}

mod fused {
    crate::devices::declare!(
        #[ignore = "needs an NVIDIA GPU"]
        BF16,
        MixedBf16
    );
}

mod with_nccl {
    use burn::tensor::DType;
    use fulmen::Peers;

    use super::*;

    /// With one rank each collective is a copy, which still goes from burn's memory through NCCL and back.
    #[test]
    #[ignore = "needs an NVIDIA GPU and NCCL"]
    fn a_lone_gpu_gets_its_own_tensors_back_from_each_collective() -> Result<()> {
        let peers = Peers::alone(&[0]);
        let device = Cuda::default().open(peers.seats[0])?.device();
        let nccl = Cuda::default().interconnect(peers)?.expect("NCCL loads");
        let counting = |count| Tensor::<1, Int>::arange(0..count, &device).float();
        // Work that fusion holds back, padded rows, a view, another type, and a long tensor.
        let tensors = || {
            vec![
                counting(3) * 2.0 + 1.0,
                Tensor::<2>::from_floats([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], &device)
                    .transpose()
                    .flatten(0, 1),
                counting(9).narrow(0, 2, 5),
                counting(7).cast(DType::F16),
                counting(1 << 22),
            ]
        };
        let read = |tensors: &[Tensor<1>]| {
            Vec::from_iter(
                tensors.iter().map(|one| (one.dtype(), one.clone().try_into_vec_as::<f32>().unwrap())),
            )
        };
        for range in [0..5, 2..3] {
            let given = tensors()[range.clone()].to_vec();
            let mut lists = [given.clone(), tensors()[range.clone()].to_vec(), tensors()[range].to_vec()];
            nccl.all_reduce(&mut lists[..1])?;
            nccl.reduce(0, &mut lists[1])?;
            nccl.broadcast(0, &mut lists[2])?;
            assert!(lists.iter().all(|list| read(list) == read(&given)));
        }
        assert!(nccl.broadcast(1, &mut tensors()).unwrap_err().to_string().contains("root = 1"));
        Ok(())
    }
}
