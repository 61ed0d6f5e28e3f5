//! Sums between GPUs. A test that starts ranks is run again, whole, by each of them.

use fulmen::prelude::*;

use crate::support::process::{part, run_part_under};
use crate::{assert_sums_through_the_host, trainer};

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn without_nccl_they_sum_through_the_host_after_one_warning() -> Result<()> {
    if part().is_none() {
        let wrapper = ["env", "FULMEN_NCCL=/nowhere/libnccl.so.2"];
        run_part_under(&wrapper, "missing", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    }
    for strategy in ["dp", "ddp"] {
        assert_sums_through_the_host(trainer().strategy(strategy).devices(2), "/nowhere/libnccl.so.2")?;
    }
    Ok(())
}

mod with_nccl {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::{Duration, Instant};

    use fulmen::accelerators::Cuda;
    use fulmen::{Accelerator, Interconnect, Inventory, Peers, Processor, Seat};

    use super::*;
    use crate::devices::updates::many_tensors;
    use crate::replay::replay;
    use crate::support::noisy::{assert_close, values};
    use crate::support::process::{leave, pick_up, run_part, signal_self};
    use crate::support::{assert_fails, diagnostics, numbers, steady};

    fn replay_under(strategy: &str) -> Result<()> {
        let (outcome, said) = diagnostics(|| {
            replay(|builder, global| builder.strategy(strategy).devices(2).global_batch_size(global))
        });
        assert!(!said.contains("through the host"), "{said}");
        outcome
    }

    macro_rules! strategies {
        ($($test:ident: $strategy:literal;)*) => {$(
            #[test]
            #[ignore = "needs two NVIDIA GPUs and NCCL"]
            fn $test() -> Result<()> {
                replay_under($strategy)
            }
        )*};
    }

    strategies! {
        dp_matches_pytorch: "dp";
        ddp_matches_pytorch: "ddp";
        ddp_spawn_matches_pytorch: "ddp_spawn";
        ddp2_matches_pytorch: "ddp2";
    }

    #[test]
    #[ignore = "needs two NVIDIA GPUs and NCCL"]
    fn buckets_that_are_summed_beside_the_backward_pass_have_every_micro_batch() -> Result<()> {
        let [beside, afterwards] = [0.01, 0.0].map(|cap| {
            let builder = trainer().strategy("ddp").devices(2).accumulate_grad_batches(3).bucket_cap_mb(cap);
            builder.max_steps(20).build()?.fit(many_tensors(60), numbers(120))
        });
        assert_close(&values(&beside?.model), &values(&afterwards?.model));
        Ok(())
    }

    /// CUDA, which hands its interconnect to a test as soon as the ranks have joined.
    struct Tried(fn(&dyn Interconnect, &Peers) -> Result<()>);

    impl Accelerator for Tried {
        fn name(&self) -> &str {
            "tried"
        }

        fn inventory(&self) -> Inventory {
            Cuda::default().inventory()
        }

        fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
            Cuda::default().open(seat)
        }

        fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
            let nccl = Cuda::default().interconnect(peers.clone())?.expect("NCCL loads");
            self.0(nccl.as_ref(), &peers)?;
            Ok(Some(nccl))
        }
    }

    fn fit(tried: Tried) -> Result<(), fulmen::Error> {
        let builder = trainer().custom_accelerator(tried).strategy("ddp").devices(2).max_steps(1);
        builder.build()?.fit(steady(), numbers(2)).map(drop)
    }

    fn own_tensors(peers: &Peers) -> Vec<Tensor<1>> {
        vec![Tensor::from_floats([1.0, 10.0 + peers.place.rank as f32], &Device::cuda(peers.seats[0].index))]
    }

    #[test]
    #[ignore = "needs two NVIDIA GPUs and NCCL"]
    fn a_root_gets_the_sum_and_gives_its_own() -> Result<()> {
        static HAS_RUN: AtomicBool = AtomicBool::new(false);
        fit(Tried(|nccl, peers| {
            let read = |tensors: Vec<Tensor<1>>| -> Vec<f32> {
                tensors.into_iter().flat_map(|one| one.try_into_vec_as::<f32>().unwrap()).collect()
            };
            let [mut summed, mut copied] = [own_tensors(peers), own_tensors(peers)];
            nccl.reduce(1, &mut summed)?;
            nccl.broadcast(1, &mut copied)?;
            assert_eq!(read(summed), [&[][..], &[2.0, 21.0]][peers.place.rank]);
            assert_eq!(read(copied), [1.0, 11.0]);
            HAS_RUN.store(true, Ordering::SeqCst);
            Ok(())
        }))?;
        assert!(HAS_RUN.load(Ordering::SeqCst));
        Ok(())
    }

    #[test]
    #[ignore = "needs two NVIDIA GPUs and NCCL"]
    fn a_rank_that_is_killed_ends_the_others_sum_within_ten_seconds() -> Result<()> {
        let Some((_, folder)) = part() else {
            let folder = tempfile::tempdir()?;
            let outcome = run_part("killed", folder.path());
            let waited: Duration = pick_up(folder.path(), "waited");
            assert!(waited < Duration::from_secs(10), "{waited:?}:\n{}", outcome.stderr);
            return Ok(());
        };
        static START: std::sync::OnceLock<Instant> = std::sync::OnceLock::new();
        let outcome = fit(Tried(|nccl, peers| {
            nccl.all_reduce(&mut [own_tensors(peers)])?;
            START.get_or_init(Instant::now);
            if peers.place.rank == 1 {
                signal_self(libc::SIGKILL);
            }
            nccl.all_reduce(&mut [own_tensors(peers)])
        }));
        assert_fails(outcome, &["rank 1"]);
        leave(&folder, "waited", &START.get().expect("the first sum finished").elapsed());
        Ok(())
    }
}
