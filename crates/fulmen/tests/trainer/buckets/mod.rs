//! Runs and weights in an object store, and the hook that tells of a complete checkpoint.

#[cfg(feature = "object-store")]
mod server;
#[cfg(feature = "object-store")]
mod with_seaweedfs;

use std::path::Path;
use std::sync::{Arc, Mutex};

use fulmen::callbacks::LambdaCallback;
use fulmen::checkpoint::{Checkpoint, Load, export_for_pytorch};
use fulmen::prelude::*;

use crate::support::*;

fn pair() -> Result<Pair> {
    Ok(quiet().max_steps(1).build()?.fit(steady(), numbers(1))?.model)
}

#[test]
fn an_address_is_never_taken_for_a_folder() -> Result<()> {
    for (address, words) in [
        ("s3:/bucket/run", "write s3://BUCKET/PATH"),
        ("gs://", "write gs://BUCKET/PATH"),
        ("s3://bucket/../run", "no `.` or `..`"),
        ("hdfs://host/run", "only the addresses s3://, gs:// and az://"),
        #[cfg(not(feature = "object-store"))]
        ("s3://bucket/run", "cargo feature `object-store`"),
    ] {
        assert_refused(silent().run_dir(address).build(), &[words]);
        assert_refused(silent().resume(address).build(), &[words]);
        assert_refused(Checkpoint::open(address), &[words]);
        assert_refused(Load::from_path(address).into_model(pair()?), &[words]);
    }
    assert_refused(silent().default_root_dir("s3://bucket/runs").build(), &["give it as run_dir"]);
    assert_refused(export_for_pytorch(&pair()?, "az://container/model.safetensors"), &["give a local path"]);
    assert!(["s3:", "gs:", "az:"].iter().all(|folder| !Path::new(folder).exists()));
    Ok(())
}

#[test]
fn credentials_in_an_address_are_refused_and_not_repeated() {
    for address in
        ["s3://key:hunter2@bucket/run", "s3://key:hunter2/x@bucket/run", "az://container/run?sig=hunter2"]
    {
        let error = assert_fails(silent().run_dir(address).build(), &["in the environment"]);
        assert!(!error.to_string().contains("hunter2"));
    }
}

/// Each checkpoint can be opened when it is announced, and is that of the step.
fn assert_announces_saves(run: &Path) -> Result<()> {
    let announced = Arc::new(Mutex::new(Vec::new()));
    let notes = announced.clone();
    let callback = LambdaCallback::new()
        .on_checkpoint_complete(move |ctx, name, progress| {
            let saved = Checkpoint::open(ctx.checkpoint_path(name).unwrap())?;
            assert_eq!(saved.progress().global_step(), progress.global_step());
            notes.lock().unwrap().push(format!("{name} {}", progress.global_step()));
            Ok(())
        })
        .on_fit_end(|ctx| Ok(ctx.save_weights("final")?));
    let builder = silent().run_dir(run).max_steps(5).checkpoint_every_n_steps(2).callback(callback);
    builder.build()?.fit(steady(), numbers(9))?;
    assert_eq!(*announced.lock().unwrap(), ["last 2", "last 4", "last 5", "final 5"]);
    Ok(())
}

#[test]
fn each_complete_checkpoint_is_announced_once() -> Result<()> {
    assert_announces_saves(tempfile::tempdir()?.path())
}
