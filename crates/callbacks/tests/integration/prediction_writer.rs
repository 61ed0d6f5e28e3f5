use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn::tensor::Device;
use fulmen_callbacks::PredictionWriter;
use fulmen_core::{Error, Loss, Optimization, Plan, Predict, Step, Task};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::tempdir;

use crate::harness::*;

/// Predicts the nth of its rows for item n, and fails past the last.
struct Recite<R>(Vec<R>);

impl<R: Send + Sync + 'static> Task for Recite<R> {
    type Model = Pair;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Pair> {
        Ok(Pair::at(0.0, device))
    }

    fn configure_optimizers(&self, _: &Pair, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(0.0))
    }

    fn training_step(&self, _: &Pair, _: Batch, _: &mut Step) -> Result<Loss> {
        Ok(Loss::skip())
    }
}

trait Row: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<R: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Row for R {}

impl<R: Row> Predict for Recite<R> {
    type Output = R;

    fn predict_step(&self, _: &Pair, batch: Batch, _: &mut Step) -> Result<Vec<R>> {
        batch.iter().map(|&item| self.0.get(item).cloned().context("no such row")).collect()
    }
}

fn predict<R: Row>(writer: PredictionWriter, rows: &[R], count: usize) -> Result<Vec<R>, Error> {
    let mut trainer = bare(1).return_predictions(false).callback(writer).build()?;
    trainer.predict(Recite(rows.to_vec()), &Pair::at(0.0, &Device::flex()), items(count).batch_size(2))
}

fn written<R: Row>(writer: fn(PathBuf) -> PredictionWriter, rows: &[R]) -> String {
    let dir = tempdir().unwrap();
    let path = dir.path().join("new folder/rows");
    predict(writer(path.clone()), rows, rows.len()).unwrap();
    assert_eq!(files(path.parent().unwrap()), ["rows"]);
    fs::read_to_string(path).unwrap()
}

#[derive(Clone, Serialize, Deserialize)]
struct Guess {
    text: String,
    score: f32,
    classes: Vec<u8>,
}

fn guesses() -> Vec<Guess> {
    let guess =
        |text: &str, score, classes: &[u8]| Guess { text: text.to_owned(), score, classes: classes.to_vec() };
    vec![guess("a, \"b\"\nc", 0.1, &[1, 2]), guess("=1+1", -2.0, &[]), guess("né", f32::NAN, &[3])]
}

#[test]
fn json_lines_hold_every_row_in_order() {
    let expected = r#"{"text":"a, \"b\"\nc","score":0.1,"classes":[1,2]}
{"text":"=1+1","score":-2.0,"classes":[]}
{"text":"né","score":null,"classes":[3]}
"#;
    assert_eq!(written(PredictionWriter::json_lines, &guesses()), expected);
}

#[test]
fn csv_keeps_the_order_of_fields_and_keeps_text_as_text() {
    let expected = "text,score,classes\n\"a, \"\"b\"\"\nc\",0.1,\"[1,2]\"\n'=1+1,-2.0,[]\nné,,[3]\n";
    assert_eq!(written(PredictionWriter::csv, &guesses()), expected);
    assert_eq!(written(PredictionWriter::csv, &[serde_json::json!({ "@x": " -y" })]), "'@x\n' -y\n");
}

#[test]
fn csv_names_the_columns_of_plain_values_and_tuples() {
    assert_eq!(
        written(PredictionWriter::csv, &[Some(u64::MAX), None]),
        "prediction\n18446744073709551615\n\"\"\n"
    );
    assert_eq!(written(PredictionWriter::csv, &[(1, true), (-2, false)]), "0,1\n1,true\n-2,false\n");
}

#[test]
fn a_failed_run_leaves_the_earlier_file_and_nothing_else() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("rows");
    fs::write(&path, "earlier").unwrap();
    assert!(predict(PredictionWriter::json_lines(&path), &[1, 2, 3], 5).is_err());
    assert_config_error(
        predict(PredictionWriter::csv(&path), &[vec![1], vec![1], vec![1, 2]], 3),
        "JSON Lines",
    );
    assert_eq!(files(dir.path()), ["rows"]);
    assert_eq!(fs::read_to_string(path).unwrap(), "earlier");
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let dir = tempdir().unwrap();
    assert_config_error(predict(PredictionWriter::csv(dir.path()), &[1], 1), "not a regular file");
    assert_config_error(predict(PredictionWriter::csv(Path::new("")), &[1], 1), "not a regular file");
    fs::write(dir.path().join("file"), "").unwrap();
    let error = predict(PredictionWriter::csv(dir.path().join("file/rows")), &[1], 1).unwrap_err();
    assert!(matches!(error, Error::Io { path, .. } if path.ends_with("file/rows")));
}
