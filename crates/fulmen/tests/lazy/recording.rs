//! What the recording device makes of a run: its graphs, its errors and its checkpoints.

use std::fs;

use burn::module::Param;
use burn::tensor::Distribution;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{Error, TrainerBuilder};
use tempfile::tempdir;

use crate::support::noisy::{self, Net, assert_close, last_weights, values};
use crate::support::process::{part, run_part};
use crate::support::*;
use crate::{stat, trainer};

/// Batch norm, Adam and a rate that changes at every step.
fn regression(dropout: f64) -> Script<Net> {
    let loss = |net: &Net, batch, step: &mut Step| Ok(net.loss(&batch, step.device()).into());
    Script::new(move |device| Net::new(6, dropout, device), loss)
        .optimized(|| Optimization::adam(0.05).cosine(20))
}

fn stats_after_each_step<M: Module + 'static>(
    task: Script<M>,
    steps: u64,
    name: &'static str,
) -> Result<Vec<u64>> {
    let mut trainer =
        trainer().max_steps(steps).callback(each_step(move |ctx, _| Ok(stat(ctx, name)))).build()?;
    trainer.fit(task, numbers(600).batch_size(6))?;
    Ok(notes(&trainer))
}

#[test]
fn a_step_is_one_graph_and_a_new_rate_or_mask_is_not_a_new_one() -> Result<()> {
    let runs = stats_after_each_step(regression(0.3), 12, "graphs_run")?;
    assert!(runs.array_windows().all(|[before, after]| after - before == 1), "{runs:?}");
    let compiled = stats_after_each_step(regression(0.3), 12, "graphs_compiled")?;
    assert_eq!(compiled[1], compiled[11]);
    Ok(())
}

#[test]
fn only_the_weights_that_changed_travel_to_a_replica() -> Result<()> {
    const FROZEN: usize = 1 << 16;
    let model = |device: &Device| {
        let ones = |length| Param::from_tensor(Tensor::<1>::ones([length], device));
        Pair { a: ones(1), b: ones(FROZEN).set_require_grad(false) }
    };
    let task = script(|pair, _, _| Ok((pair.a.val() * pair.b.val().mean()).into())).with_model(model);
    let copied = each_step(|ctx, _| Ok(stat(ctx, "bytes_copied")));
    let mut trainer = trainer().devices(2).max_steps(4).callback(copied).build()?;
    assert_eq!(trainer.fit(task, numbers(8))?.model.a.val().into_scalar::<f32>(), -3.0);
    let copied = notes::<u64>(&trainer);
    assert!(copied[0] >= 4 * FROZEN as u64 && (4..64).contains(&(copied[3] - copied[2])), "{copied:?}");
    Ok(())
}

#[test]
fn a_run_moves_from_the_cpu_to_xla_and_back() -> Result<()> {
    let (moved, stayed) = (tempdir()?, tempdir()?);
    let fit = |builder: TrainerBuilder, accelerator, steps: u64| {
        let builder = builder.accelerator(accelerator).devices(1).max_steps(steps).resume("auto");
        builder.build()?.fit(regression(0.0), numbers(24).batch_size(6))
    };
    fit(silent().run_dir(moved.path()), "cpu", 2)?;
    let on_xla = fit(silent().run_dir(moved.path()), "xla", 5)?;
    assert!(on_xla.task.seen().len() == 3 && !on_xla.model.devices().contains(&Device::flex()));
    let back = fit(silent().run_dir(moved.path()), "cpu", 8)?;
    assert_eq!(back.task.seen().len(), 3);
    assert_close(&values(&back.model), &values(&fit(silent().run_dir(stayed.path()), "cpu", 8)?.model));
    Ok(())
}

#[test]
fn a_run_with_dropout_resumes_to_the_same_weights() -> Result<()> {
    for accelerator in ["xla", "ipu-sim"] {
        let (cut, unbroken) = (tempdir()?, tempdir()?);
        let fit = |folder: &tempfile::TempDir, steps: u64| {
            let builder = silent().accelerator(accelerator).run_dir(folder.path()).resume("auto");
            builder.max_steps(steps).build()?.fit(noisy::task(), noisy::data())
        };
        fit(&cut, 3)?;
        assert_close(&values(&fit(&cut, 6)?.model), &values(&fit(&unbroken, 6)?.model));
        // XLA fuses a resumed run's first step in another way, and so rounds it in another.
        assert!(accelerator == "xla" || last_weights(cut.path()) == last_weights(unbroken.path()));
    }
    Ok(())
}

#[test]
fn the_checkpoint_writer_never_frees_a_tensor_that_a_step_is_using() -> Result<()> {
    let folder = tempdir()?;
    let builder = silent().accelerator("xla").run_dir(folder.path()).checkpoint_every_n_steps(1);
    let fitted = builder.max_steps(300).build()?.fit(regression(0.0), numbers(600).batch_size(6))?;
    assert_eq!(fitted.task.seen().len(), 300);
    Ok(())
}

#[test]
fn it_learns_in_bf16() -> Result<()> {
    for precision in [Precision::MixedBf16, Precision::TrueBf16] {
        let losses = each_step(|_, report| Ok(report.read_loss().unwrap()));
        let mut trainer = trainer().precision(precision).max_steps(20).callback(losses).build()?;
        trainer.fit(regression(0.0), numbers(32).batch_size(32))?;
        let losses = notes::<f64>(&trainer);
        assert!(losses[19] < 0.9 * losses[0], "{precision}: {losses:?}");
    }
    Ok(())
}

#[test]
fn an_operation_with_no_lowering_runs_on_the_cpu_and_is_counted_with_one_warning() -> Result<()> {
    let sorting = || {
        script(|pair, _, step| {
            let least = Tensor::<1>::from_floats([3.0, 2.0, 5.0], step.device()).sort(0).narrow(0, 0, 1);
            Ok((pair.a.val() * least).into())
        })
    };
    let (fitted, said) = diagnostics(|| trainer().max_steps(3).build()?.fit(sorting(), numbers(8)));
    assert_eq!(fitted?.model.values(), [-6.0, 0.0]);
    assert_eq!(said.matches("falls back to the CPU").count(), 1, "{said}");
    assert_eq!(stats_after_each_step(sorting(), 3, "fallbacks")?, [1, 2, 3]);
    Ok(())
}

#[test]
fn shapes_that_keep_changing_are_warned_of_and_do_not_fill_the_cache() -> Result<()> {
    let growing = script(|pair, _, step| {
        let length = 1 + step.progress().global_step() as usize;
        Ok((pair.a.val() * Tensor::<1>::ones([length], step.device())).sum().into())
    });
    let (cached, said) = diagnostics(|| stats_after_each_step(growing, 70, "graphs_cached"));
    assert_eq!(cached?.into_iter().max(), Some(64));
    assert_eq!(said.matches("had to be compiled").count(), 1, "{said}");
    assert!(said.contains("had the shapes") && said.contains("pad the batches"), "{said}");
    Ok(())
}

#[test]
fn a_program_that_does_not_compile_ends_the_run_with_the_cause() -> Result<()> {
    // burn leaves this check to the backend.
    let misfit = script(|pair, _, step| {
        let [x, rows] = [[2, 3], [2, 4]].map(|shape| Tensor::<2>::ones(shape, step.device()));
        let indices = Tensor::<1, Int>::zeros([2], step.device());
        Ok((pair.a.val() * x.select_assign(0, indices, rows, burn::tensor::IndexingUpdateOp::Add).sum())
            .into())
    });
    assert_fails(
        trainer().max_steps(2).build()?.fit(misfit, numbers(8)),
        &["cannot compile a graph", "scatter"],
    );
    Ok(())
}

/// burn's server has no case for it.
#[test]
fn a_cast_between_integer_types_is_an_error_and_the_next_run_works() -> Result<()> {
    let casting = script(|pair, _, step| {
        let wide = Tensor::<1, Int>::ones([1], step.device()).cast(burn::tensor::IntDType::I64);
        Ok((pair.a.val() * wide.float()).into())
    });
    assert_fails(trainer().max_steps(2).build()?.fit(casting, numbers(8)), &["cast between integer types"]);
    assert_eq!(trainer().max_steps(2).build()?.fit(steady(), numbers(8))?.model.values(), [-2.0, 0.0]);
    Ok(())
}

#[test]
fn a_program_too_large_for_memory_ends_the_run_with_advice() -> Result<()> {
    let greedy = script(|pair, _, step| {
        let huge = Tensor::<2>::random([1 << 23, 1 << 23], Distribution::Default, step.device());
        Ok((pair.a.val() * huge.clone().matmul(huge).sum()).into())
    });
    let outcome = trainer().max_steps(2).build()?.fit(greedy, numbers(8).batch_size(4));
    assert!(matches!(assert_fails(outcome, &["accumulate_grad_batches = 2"]), Error::OutOfMemory { .. }));
    Ok(())
}

#[test]
fn the_weights_and_their_moments_are_donated() -> Result<()> {
    let scratch = crate::process::Scratch::new();
    let mut command = scratch.command("classify --accelerator xla --max-steps 3 --limit-val-batches 0");
    assert!(command.env("FULMEN_XLA_DUMP", scratch.path("programs")).output()?.status.success());
    let donations = |file: std::io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        text.matches("tensor<512x256xf32> {tf.aliasing_output").count()
    };
    assert_eq!(scratch.path("programs").read_dir()?.map(donations).max(), Some(3));
    Ok(())
}

#[test]
fn it_opens_only_loopback_and_a_client_without_the_token_is_refused() -> Result<()> {
    // The sockets are the process's, so no other test may share it.
    if part().is_none() {
        run_part("listen", tempdir()?.path()).assert_success();
        return Ok(());
    }
    let model = |device: &Device| Param::from_tensor(Tensor::<1>::ones([2], device));
    let task = Script::new(model, |weight, _, _| Ok(weight.val().sum().into()));
    let weight = trainer().max_steps(1).build()?.fit(task, numbers(1))?.model;

    let links = fs::read_dir("/proc/self/fd")?.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let links: Vec<_> = links.map(|link| link.to_string_lossy().into_owned()).collect();
    let mut ports = Vec::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        for line in fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default().lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            if links.contains(&format!("socket:[{}]", fields[9])) {
                let port = fields[1].strip_prefix("0100007F:").filter(|_| table == "tcp").expect(line);
                ports.extend((fields[3] == "0A").then(|| u16::from_str_radix(port, 16).unwrap()));
            }
        }
    }
    let [port] = ports[..] else { panic!("it listens on {ports:?}") };
    let stranger =
        burn::remote::RemoteHost::websocket(&format!("ws://127.0.0.1:{port}")).with_credential("a guess");
    assert!(Device::remote_options(&stranger).init().is_err());
    assert_eq!(values(&weight), [0.0; 2]);
    Ok(())
}
