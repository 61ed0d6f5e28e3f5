//! The CUDA backend and a real NVRTC, on a mock driver with two H100s whose kernels do nothing.

use std::collections::BTreeSet;
use std::env;

use burn::tensor::FloatDType::{BF16, F32};
use fulmen::accelerators::Cuda;
use fulmen::ops::{self, Attention, CrossEntropy};
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{Accelerator, Peers};

use crate::devices::updates::many_tensors;
use crate::devices::with_device;
use crate::mock_driver::{DRIVER, library};
use crate::process::Scratch;
use crate::support::process::{part, run_part_under};
use crate::support::{each_step, numbers};
use crate::trainer;

const KERNELS: &str = "activate activate_backward add_up attend copy drop_out gradient_of_queries gradients_of_keys_and_values \
    logits_to_gradients mean_loss normalize normalize_backward rotate row_losses step sum_blocks sum_differences \
    sum_for_parameters sum_tensors sums_to_statistics";

/// Runs the calling test again on the mock, and gives the driver's log.
fn run_on_the_mock(scratch: &Scratch) -> String {
    // cudarc asks for the first name, and Fulmen for the second.
    let driver = library(scratch, "libcuda.so", DRIVER);
    _ = std::os::unix::fs::symlink(driver, scratch.path("libcuda.so.1"));
    let (folder, log) = (scratch.path(""), scratch.write("driver.log", ""));
    let settings = [
        format!("LD_LIBRARY_PATH={}:{}", folder.display(), env::var("LD_LIBRARY_PATH").unwrap_or_default()),
        format!("MOCK_DRIVER_LOG={}", log.display()),
        format!("XDG_CACHE_HOME={}", folder.display()),
    ];
    let wrapper = ["env", "-C", folder.to_str().unwrap(), &settings[0], &settings[1], &settings[2]];
    run_part_under(&wrapper, "mock", &folder).assert_success();
    scratch.read("driver.log")
}

fn events<'a>(log: &'a str, kind: &'a str) -> impl Iterator<Item = &'a str> {
    log.lines().filter_map(move |line| line.strip_prefix(kind)?.strip_prefix(' '))
}

fn call_every_operation(device: &Device) {
    for dtype in [F32, BF16] {
        let device = device.clone().autodiff();
        let x = Tensor::<4>::ones([2, 64, 4, 64], &device).cast(dtype).detach().require_grad();
        let row = Tensor::<1>::ones([64], &device).cast(dtype).detach().require_grad();
        let (x, row) = (|| x.clone(), || row.clone());
        let tokens = Tensor::<2, Int>::zeros([2, 64], &device);
        let options = Attention::default().causal().padding(tokens.clone().equal_scalar(1)).dropout(0.1);
        let results = [
            ops::gelu(x()),
            ops::gelu_tanh(x()),
            ops::swiglu(x(), x()),
            ops::dropout(x(), 0.1),
            ops::rotary_embedding(x(), 1e4),
            ops::layer_norm(x(), row(), Some(row()), 1e-5),
            ops::rms_norm(x(), row(), 1e-5),
            ops::batch_norm_relu(x(), Some(x()), row(), row(), None, 1e-5).0,
            ops::attention(x(), x(), x(), options),
        ];
        let features = results.into_iter().reduce(Tensor::add).unwrap().reshape([128, 256]);
        let (weight, targets) = (x().reshape([256, 128]), tokens.flatten(0, 1));
        ops::linear_cross_entropy(features, weight, None, targets, CrossEntropy::default()).mean.backward();
        device.sync().unwrap();
    }
}

#[test]
#[ignore = "needs NVRTC and a C compiler"]
fn every_kernel_compiles_for_an_h100() -> Result<()> {
    if part().is_some() {
        with_device(call_every_operation);
        let mut trainer =
            trainer().precision(Precision::MixedBf16).gradient_clip_val(1.0).max_steps(2).build()?;
        trainer.fit(many_tensors(3).optimized(|| Optimization::adamw(0.1)), numbers(2))?;
        return Ok(());
    }
    let log = run_on_the_mock(&Scratch::new());
    let modules = BTreeSet::from_iter(events(&log, "module"));
    println!("{modules:#?}");
    assert!(modules.iter().all(|module| module.starts_with("sm_90")));
    for name in KERNELS.split_whitespace() {
        assert!(modules.iter().any(|module| module.contains(&format!(" {name}"))), "no {name}");
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC and a C compiler"]
fn a_second_process_finds_the_kernels_on_disk() -> Result<()> {
    if let Some((_, folder)) = part() {
        trainer().max_steps(1).build()?.fit(many_tensors(1), numbers(1))?;
        let mapped = std::fs::read_to_string("/proc/self/maps")?;
        // NVRTC loads this library when it first compiles.
        return Ok(std::fs::write(
            folder.join("compiled"),
            mapped.contains("libnvrtc-builtins").to_string(),
        )?);
    }
    let scratch = Scratch::new();
    let compiles = || {
        assert!(events(&run_on_the_mock(&scratch), "module").count() > 0);
        scratch.read("compiled")
    };
    assert_eq!([compiles(), compiles()], ["true", "false"]);
    Ok(())
}

#[test]
#[ignore = "needs NVRTC and a C compiler"]
fn the_weights_reach_a_replica_in_one_copy_and_nothing_crosses_the_host() -> Result<()> {
    if let Some((_, folder)) = part() {
        let log_by_step = move |ctx: &mut Context, _: &_| {
            ctx.device().sync()?;
            let (log, step) = (folder.join("driver.log"), ctx.progress().global_step());
            Ok(std::fs::rename(log, folder.join(format!("step-{step}.log")))?)
        };
        let builder = trainer().strategy("dp").devices(2).batch_size(2).max_steps(4);
        builder.callback(each_step(log_by_step)).build()?.fit(many_tensors(60), numbers(16))?;
        return Ok(std::fs::write(part().unwrap().1.join("driver.log"), "")?);
    }
    let scratch = Scratch::new();
    run_on_the_mock(&scratch);
    let step = scratch.read("step-3.log");
    let copies = Vec::from_iter(events(&step, "to-peer").map(|bytes| bytes.parse::<usize>().unwrap()));
    // The rest are the gradients, which without NCCL come back one at a time.
    let (weights, gradients) = (copies[0], copies[1..].iter().sum());
    assert!(weights >= gradients && gradients > 0 && events(&step, "to-host").count() == 0, "{step}");
    Ok(())
}

#[test]
#[ignore = "needs NVRTC and a C compiler"]
fn every_thread_launches_on_one_stream() {
    if part().is_some() {
        let launch = |device: &Device| drop(Tensor::<1>::ones([8], device).exp().into_data());
        return with_device(move |device| std::thread::scope(|scope| drop(scope.spawn(|| launch(device)))));
    }
    let log = run_on_the_mock(&Scratch::new());
    assert_eq!(BTreeSet::from_iter(events(&log, "launch-on")).len(), 1, "{log}");
}

#[test]
#[ignore = "needs NVRTC and a C compiler"]
fn a_gpu_that_was_used_before_the_trainer_trains_alone_and_joins_no_other_process() -> Result<()> {
    if part().is_none() {
        run_on_the_mock(&Scratch::new());
        return Ok(());
    }
    Device::cuda(0).sync()?;
    trainer().max_steps(1).build()?.fit(many_tensors(1), numbers(1))?;
    let mut peers = Peers::alone(&[0]);
    peers.world_size = 2;
    let error = Cuda::default().interconnect(peers).err().expect("it is refused");
    assert!(error.to_string().contains("used GPU 0 before the trainer"), "{error}");
    Ok(())
}
