//! The `fulmen` command.

use std::fs;

use crate::process::{Scratch, printed};

const LAST: &str = "run/checkpoints/last";

fn with_a_run() -> Scratch {
    let scratch = Scratch::new();
    scratch.run("starter --run-dir run --max-steps 32 --width 3");
    scratch
}

#[test]
fn devices_says_what_is_there_and_how_to_get_the_rest() {
    let listing = Scratch::new().run("fulmen devices");
    let cores = std::thread::available_parallelism().unwrap();
    for line in
        [&format!("cpu      cores: {cores}"), "cuda     is not compiled in; build with", "auto     is cpu"]
    {
        assert!(listing.contains(line), "{listing}");
    }
}

#[test]
fn inspect_shows_the_progress_the_metrics_and_the_tensors() {
    let scratch = with_a_run();
    let listing = scratch.run(&format!("fulmen inspect {LAST}"));
    for part in ["the whole run", "step   32", "items  1000", "10 elements", "hidden.weight  f32 [1, 3]"] {
        assert!(listing.contains(part), "no {part:?} in:\n{listing}");
    }
    assert_eq!(printed(&listing, "  val_loss") as f32, scratch.metric("run", "val_loss") as f32);
    scratch.refuses("fulmen inspect run", 1, &["it is a run folder", "checkpoints/last"]);
}

#[test]
fn verify_names_the_damaged_file_and_goes_on() {
    let scratch = with_a_run();
    assert_eq!(scratch.run(&format!("fulmen verify {LAST}")), format!("{LAST}: whole\n"));
    for file in ["manifest.json", "model.safetensors", "state.json", "state.safetensors"] {
        scratch.write(&format!("copy/{file}"), fs::read(scratch.path(LAST).join(file)).unwrap());
    }
    scratch.write("copy/state.safetensors", "short");
    let both = format!("fulmen verify copy {LAST}");
    scratch.refuses(&both, 1, &["copy/state.safetensors", "truncated"]);
    assert_eq!(scratch.output(&both).stdout, format!("{LAST}: whole\n").as_bytes());
}

#[test]
fn export_transposes_linear_weights_and_overwrites_nothing() {
    let scratch = with_a_run();
    scratch.run(&format!("fulmen export {LAST} out/model.safetensors"));
    let file = fs::read(scratch.path("out/model.safetensors")).unwrap();
    let header = serde_json::Deserializer::from_slice(&file[8..]).into_iter().next();
    let header: serde_json::Value = header.unwrap().unwrap();
    assert_eq!(header["hidden.weight"]["shape"], serde_json::json!([3, 1]));
    scratch.refuses(&format!("fulmen export {LAST} {LAST}/model.safetensors"), 2, &["exists"]);
}

#[test]
fn new_writes_the_starter_and_depends_on_this_checkout() {
    let scratch = Scratch::new();
    let manifest = |name: &str| scratch.read(&format!("{name}/Cargo.toml")).parse::<toml::Table>().unwrap();
    scratch.run("fulmen new a/my-net");
    assert_eq!(manifest("a/my-net")["package"]["name"].as_str(), Some("my-net"));
    let own = fs::canonicalize(env!("CARGO_MANIFEST_DIR")).unwrap();
    assert_eq!(manifest("a/my-net")["dependencies"]["fulmen"]["path"].as_str(), own.to_str());
    assert_eq!(scratch.read("a/my-net/src/main.rs"), include_str!("../../src/bin/fulmen/template/main.rs"));
    scratch.run("fulmen new VERSION --git file:///NAME\"x");
    assert_eq!(manifest("VERSION")["package"]["name"].as_str(), Some("VERSION"));
    assert_eq!(manifest("VERSION")["dependencies"]["fulmen"]["git"].as_str(), Some("file:///NAME\"x"));

    scratch.refuses("fulmen new a/my-net", 2, &["not an empty folder"]);
    scratch.refuses("fulmen new 2d", 2, &["2d", "cannot name a package"]);
    scratch.refuses("fulmen new burn", 2, &["`burn`"]);
    scratch.refuses("fulmen new b --path a", 2, &["no crates/fulmen"]);
    assert!(!scratch.path("b").exists());
}

#[test]
fn the_starter_learns_its_wave() {
    // Answering 0 everywhere scores 0.52.
    assert!(printed(&Scratch::new().run("starter"), "val_loss") < 0.01);
}
