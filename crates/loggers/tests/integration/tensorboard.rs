use std::fs;
use std::path::Path;
use std::process::Command;

use fulmen_core::logger::{Image, Logger, Status};
use fulmen_loggers::TensorBoardLogger;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{Server, at, decode_png, eventually, hyperparameters, log, resume, train};

#[test]
fn a_rewind_removes_later_and_torn_records() {
    let dir = tempdir().unwrap();
    let mut logger = resume(TensorBoardLogger::new(), dir.path(), 0);
    train(&mut logger, 1..=200, 0.0);
    logger.flush().unwrap();
    let file = fs::read_dir(dir.path().join("tensorboard")).unwrap().next().unwrap().unwrap().path();
    let checkpointed = fs::read(&file).unwrap();
    train(&mut logger, 201..=202, 0.0);
    logger.close(Status::Failed).unwrap();
    let whole = fs::read(&file).unwrap();
    for cut in checkpointed.len()..=whole.len() {
        fs::write(&file, &whole[..cut]).unwrap();
        resume(TensorBoardLogger::new(), dir.path(), 200);
        assert_eq!(fs::read(&file).unwrap(), checkpointed, "cut at byte {cut}");
    }
}

/// TensorBoard has two readers, one in Rust and one in Python.
mod with_tensorboard {
    use super::*;

    #[test]
    #[ignore = "needs tensorboard"]
    fn the_fast_reader_shows_a_resumed_run() {
        shows_a_resumed_run("--load_fast=true");
    }

    #[test]
    #[ignore = "needs tensorboard"]
    fn the_python_reader_shows_a_resumed_run() {
        shows_a_resumed_run("--load_fast=false");
    }
}

fn start(dir: &Path, reader: &str) -> Server {
    let mut command = Command::new("python3");
    command.args(["-m", "tensorboard.main", reader, "--reload_interval=1", "--logdir"]).arg(dir);
    Server::start(&mut command, "/data/runs")
}

fn series(server: &Server, route: &str, tag: &str) -> Vec<Value> {
    let answer = server.json(&format!("/data/plugin/{route}?run=tensorboard&tag={tag}"));
    answer.as_array().cloned().unwrap_or_default()
}

/// The steps and values of `loss`, once `last` is among the values.
fn losses(server: &Server, last: f64) -> Value {
    eventually("the loss", || {
        let points = series(server, "scalars/scalars", "loss");
        (points.last()?[2] == last).then(|| points.iter().map(|point| json!([point[1], point[2]])).collect())
    })
}

fn shows_a_resumed_run(reader: &str) {
    let dir = tempdir().unwrap();
    let mut logger = resume(TensorBoardLogger::new(), dir.path(), 0);
    let values = json!({ "lr": 0.5, "model": "cnn", "ema": true });
    logger.log_hyperparameters(&hyperparameters(values.clone())).unwrap();
    train(&mut logger, 1..=2, 0.0);
    log(&mut logger, 2, &[("nan", f64::NAN), ("low", f64::NEG_INFINITY)]);
    logger.log_text(at(2), "note", "**é** < 1").unwrap();
    logger.log_image(at(2), "picture", &Image::new(2, 1, 3, vec![1, 2, 3, 4, 5, 6]).unwrap()).unwrap();
    logger.log_histogram(at(2), "weights", &[0.0, 0.5, 30.0, f32::NAN]).unwrap();
    train(&mut logger, 3..=5, 0.0);
    log(&mut logger, 5, &[("forgotten", 1.0)]);
    logger.close(Status::Failed).unwrap();
    let watching = start(dir.path(), reader);
    losses(&watching, 5.0);

    let mut logger = resume(logger, dir.path(), 2);
    logger.log_hyperparameters(&hyperparameters(values.clone())).unwrap();
    train(&mut logger, 3..=3, 0.5);
    logger.close(Status::Completed).unwrap();
    let expected = json!([[1, 1.0], [2, 2.0], [3, 3.5]]);
    assert_eq!(losses(&watching, 3.5), expected);

    let server = start(dir.path(), reader);
    assert_eq!(losses(&server, 3.5), expected);
    assert!(series(&server, "scalars/scalars", "forgotten").is_empty());
    assert_eq!(series(&server, "scalars/scalars", "nan")[0][2], "NaN");
    assert_eq!(series(&server, "scalars/scalars", "low")[0][2], "-Infinity");
    assert_eq!(series(&server, "text/text", "note")[0]["text"], "<p><strong>é</strong> &lt; 1</p>");

    let bins = series(&server, "histograms/histograms", "weights")[0][2].clone();
    assert_eq!((&bins[0], &bins[29]), (&json!([0.0, 1.0, 2.0]), &json!([29.0, 30.0, 1.0])));

    let query = series(&server, "images/images", "picture")[0]["query"].as_str().unwrap().to_owned();
    let png = server.bytes(&format!("/data/plugin/images/individualImage?{query}")).unwrap();
    assert_eq!(decode_png(&png), "RGB (2, 1) [1, 2, 3, 4, 5, 6]");

    let request = json!({ "sliceSize": 9, "allowedStatuses": ["STATUS_SUCCESS"] });
    let answer = ureq::post(format!("{}/data/plugin/hparams/session_groups", server.uri)).send_json(request);
    let groups: Value = answer.unwrap().body_mut().read_json().unwrap();
    assert_eq!(groups["sessionGroups"][0]["hparams"], values);
}
