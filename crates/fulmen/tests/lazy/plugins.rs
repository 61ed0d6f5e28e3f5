//! Hardware and plugins that are missing or wrong.

use std::path::Path;

use fulmen::Bound;
use fulmen::accelerators::{PerCore, Xla};
use fulmen::prelude::*;

use crate::mock_driver::library;
use crate::process::Scratch;
use crate::support::{OnPaper, assert_fails, assert_refused, numbers, quiet, steady};
use crate::trainer;

fn assert_does_not_load(plugin: &Path, parts: &[&str]) {
    let mut trainer = quiet().custom_accelerator(Xla::new(plugin)).max_steps(1).build().unwrap();
    assert_fails(trainer.fit(steady(), numbers(1)), &[&[plugin.to_str().unwrap()], parts].concat());
}

#[test]
fn a_missing_wrong_or_old_plugin_is_named_with_the_cause() {
    let scratch = Scratch::new();
    let library = |name: &str, source: &str| library(&scratch, name, source);
    let speaking =
        |minor| format!("int api[10] = {{40, [8] = 0, {minor}}}; void *GetPjrtApi(void) {{ return api; }}");
    assert_does_not_load(&scratch.path("missing.so"), &["No such file"]);
    assert_does_not_load(&scratch.write("text.so", "not a library"), &["too short"]);
    assert_does_not_load(&library("other.so", "int unrelated;"), &["no `GetPjrtApi`"]);
    assert_does_not_load(&library("old.so", &speaking(40)), &["speaks PJRT 0.40", "0.81"]);
    assert_does_not_load(&library("hollow.so", &speaking(81)), &["lacks PJRT_Plugin_Initialize"]);
}

#[test]
fn the_command_line_asks_for_a_plugin_and_never_takes_libtpu_for_one() {
    let scratch = Scratch::new();
    let refusal = |plugin: Option<&Path>| {
        let mut command = scratch.command("classify --accelerator xla");
        command.env_remove("FULMEN_PJRT_PLUGIN").envs(plugin.map(|path| ("FULMEN_PJRT_PLUGIN", path)));
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal(None).contains("set FULMEN_PJRT_PLUGIN"));
    assert!(refusal(Some(&scratch.path("nothing.so"))).contains("finds no file"));
    assert!(refusal(Some(&scratch.write("libtpu.so", ""))).contains("choose `tpu`"));
}

#[test]
fn a_tpu_or_an_ipu_that_is_not_there_is_never_the_cpu() -> Result<()> {
    assert_refused(quiet().accelerator("tpu").build(), &["finds no TPU"]);
    assert_refused(
        quiet().accelerator("ipu").build(),
        &["Graphcore hardware", "not supported yet", "`ipu-sim`"],
    );
    assert_fails(trainer().devices(9).build()?.fit(steady(), numbers(9)), &["only 8", "fewer devices"]);
    Ok(())
}

#[test]
fn a_tpus_cores_count_as_ranks_do() -> Result<()> {
    let on_a_tpu = || quiet().custom_accelerator(OnPaper("tpu", 8)).max_epochs(1);
    assert_eq!(on_a_tpu().devices([1]).build()?.estimated_stepping_batches(numbers(64))?, Bound::Finite(64));
    assert_eq!(on_a_tpu().devices(8).build()?.estimated_stepping_batches(numbers(64))?, Bound::Finite(8));
    assert_refused(on_a_tpu().custom_strategy(PerCore).num_nodes(2).build(), &["one host"]);
    assert_refused(on_a_tpu().strategy("sharded").build(), &["one process owns a TPU"]);
    Ok(())
}
