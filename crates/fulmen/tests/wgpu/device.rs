//! What the trainer asks of the device, and what comes back.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::Distribution;
use fulmen::TrainerBuilder;
use fulmen::callbacks::DeviceStatsMonitor;
use fulmen::prelude::*;
use tempfile::tempdir;

use crate::out_of_memory::assert_is_reported_and_survived;
use crate::support::noisy::{Net, assert_close, values};
use crate::support::process::{part, run_part};
use crate::support::{Script, each_step, notes, numbers, script, silent, steady};
use crate::trainer;

/// Batch norm and Adam. It has no dropout, for which each backend draws its own numbers.
fn regression() -> Script<Net> {
    let task = Script::new(
        |device| Net::new(6, 0.0, device),
        |net: &Net, batch, step| {
            let loss = net.loss(&batch, step.device());
            step.log("loss", &loss);
            step.log("epoch_loss", &loss).per_epoch();
            Ok(loss.into())
        },
    );
    task.optimized(|| Optimization::adam(0.05))
}

#[test]
fn a_run_moves_from_the_cpu_to_wgpu_and_back() -> Result<()> {
    let (moved, stayed) = (tempdir()?, tempdir()?);
    let fit = |builder: TrainerBuilder, accelerator, steps: u64| {
        let builder = builder.accelerator(accelerator).devices(1).max_steps(steps).resume("auto");
        builder.build()?.fit(regression(), numbers(24).batch_size(6))
    };
    fit(silent().run_dir(moved.path()), "cpu", 2)?;
    let on_wgpu = fit(silent().run_dir(moved.path()), "wgpu", 5)?;
    assert_eq!(on_wgpu.task.seen().len(), 3);
    assert!(on_wgpu.model.devices().iter().all(|device| *device != Device::flex()));
    let back = fit(silent().run_dir(moved.path()), "cpu", 8)?;
    assert_eq!(back.task.seen().len(), 3);
    assert_close(&values(&back.model), &values(&fit(silent().run_dir(stayed.path()), "cpu", 8)?.model));
    Ok(())
}

#[test]
fn what_was_read_does_not_change_when_the_tensor_is_updated_in_place() -> Result<()> {
    let weight = trainer().max_steps(1).build()?.fit(steady(), numbers(1))?.model.a.val();
    let tensor = Tensor::<1>::from_floats([1.0, 2.0], &weight.device()).without_autodiff();
    let read = tensor.to_data();
    assert_eq!((tensor + 1.0).try_into_vec_as::<f32>()?, [2.0, 3.0]);
    assert_eq!(read.try_into_vec_as::<f32>()?, [1.0, 2.0]);
    Ok(())
}

/// Every read maps a buffer, and wgpu logs each call of its API.
struct Reads(AtomicU64);

impl log::Log for Reads {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("wgpu_core")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) && record.args().to_string().starts_with("Buffer::map_async") {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn flush(&self) {}
}

#[test]
fn only_log_steps_read_from_the_device() -> Result<()> {
    static READS: Reads = Reads(AtomicU64::new(0));
    // The count is the process's, so no other test may share it.
    let Some((_, folder)) = part() else {
        run_part("count", tempdir()?.path()).assert_success();
        return Ok(());
    };
    log::set_logger(&READS).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let steps_that_read = |detect_anomaly| -> Result<Vec<usize>> {
        let builder = Trainer::builder().accelerator("wgpu").devices(1).default_root_dir(&folder);
        let mut trainer = builder
            .max_steps(14)
            .log_every_n_steps(4)
            .accumulate_grad_batches(2)
            .gradient_clip_val(0.5)
            .detect_anomaly(detect_anomaly)
            .callback(DeviceStatsMonitor::new())
            .callback(each_step(|_, _| Ok(READS.0.swap(0, Ordering::SeqCst))))
            .build()?;
        trainer.fit(regression(), numbers(600).batch_size(6))?;
        // Autotuning reads its timings, the first time that it meets an operation.
        let reads = (1..).zip(notes::<u64>(&trainer)).skip(4);
        Ok(reads.filter_map(|(step, reads)| (reads > 0).then_some(step)).collect())
    };
    assert_eq!(steps_that_read(false)?, [8, 12, 14]);
    assert_eq!(steps_that_read(true)?, Vec::from_iter(5..=14));
    Ok(())
}

#[test]
fn the_monitor_logs_the_allocators_figures_and_their_peaks() -> Result<()> {
    const BYTES: usize = 1 << 24;
    let mut ballast = None;
    let hold_for_one_step = each_step(move |ctx, _| {
        let is_first = ctx.progress().global_step() == 1;
        drop(ballast.take());
        ballast = is_first.then(|| Tensor::<1>::from_floats(vec![0.0; BYTES / 4].as_slice(), ctx.device()));
        Ok(ballast.is_some())
    });
    let builder = trainer().max_steps(4).log_every_n_steps(1).callback(DeviceStatsMonitor::new());
    let metrics = builder.callback(hold_for_one_step).build()?.fit(steady(), numbers(8))?.metrics;
    let figure = |name: &str| metrics[format!("device/{name}").as_str()];
    for name in ["allocations", "used_bytes", "reserved_bytes", "padding_bytes"] {
        assert!(figure(name) <= figure(&format!("sampled_peak_{name}")), "{name}");
    }
    assert!(figure("allocations") >= 2.0 && figure("used_bytes") <= figure("reserved_bytes"));
    assert!(figure("used_bytes") < BYTES as f64 && figure("sampled_peak_used_bytes") >= BYTES as f64);
    Ok(())
}

#[test]
fn a_tensor_too_large_for_the_device_is_an_error_and_the_device_works_afterwards() -> Result<()> {
    // From 5 items on, it asks for 4 GiB in one buffer, beyond the driver's limit.
    let greedy = || {
        script(|pair, batch, step| {
            let length = if batch.len() < 5 { 2 } else { 1 << 30 };
            let noise = Tensor::<1>::random([length], Distribution::Default, step.device());
            let loss = pair.slope(1.0) + noise.narrow(0, 0, 1);
            step.log("loss", &loss);
            Ok(loss.into())
        })
    };
    assert_is_reported_and_survived(greedy)
}
