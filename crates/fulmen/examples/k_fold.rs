//! Cross-validates a regression: `cargo run --release -p fulmen --example k_fold`.

#[path = "common/table.rs"]
mod table;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use burn::nn::{Linear, LinearConfig};
use clap::Parser;
use fulmen::callbacks::{EarlyStopping, LearningRateMonitor};
use fulmen::rand::{RngExt, SeedableRng, seq::SliceRandom};
use fulmen::{HostRng, files::Csv, metrics::Rmse, optim::Plateau, prelude::*};
use table::TableArgs;

/// Scores a small network on each fold of a table.
#[derive(Parser)]
struct Args {
    /// A CSV file [default: a made-up table]
    #[arg(long)]
    data: Option<PathBuf>,
    /// The column to predict [default: the one headed `target` or `label`, or else the last]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    label_column: Option<String>,
    /// A column to leave out; give the flag once for each
    #[arg(long, value_name = "COLUMN", requires = "data")]
    ignore_column: Vec<String>,
    #[command(flatten)]
    table: TableArgs,
    /// How many parts to cut the rows into
    #[arg(long, default_value_t = 4)]
    folds: usize,
}

/// The features, and then the target.
type Row = Vec<f32>;

#[derive(Clone, Copy)]
struct Regression {
    features: usize,
    /// The target's deviation, to report errors in its own units.
    unit: f32,
}

impl Task for Regression {
    type Model = (Linear, Linear);
    type Batch = (Tensor<2>, Tensor<1>);

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((LinearConfig::new(self.features, 16).init(device), LinearConfig::new(16, 1).init(device)))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(0.05).plateau(Plateau::min("val_loss").factor(0.3).patience(2)))
    }

    fn training_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<Loss> {
        let loss = (forward(net, x) - y).square().mean();
        step.log("train_loss", &loss).per_epoch();
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<()> {
        let guess = forward(net, x);
        step.log("val_loss", (guess.clone() - y.clone()).square().mean());
        step.track("val_rmse", Rmse::default(), (guess * self.unit, y * self.unit));
        Ok(())
    }
}

fn forward((hidden, output): &(Linear, Linear), x: Tensor<2>) -> Tensor<1> {
    output.forward(hidden.forward(x).tanh()).squeeze_dim(1)
}

fn collate(rows: Vec<Row>, device: &Device) -> (Tensor<2>, Tensor<1>) {
    let table = Tensor::<2>::from_data(TensorData::new(rows.concat(), [rows.len(), rows[0].len()]), device);
    (table.clone().slice(s![.., ..-1]), table.slice(s![.., -1]).squeeze_dim(1))
}

fn read(path: &Path, Args { label_column, ignore_column, table, .. }: &Args) -> Result<Vec<Row>> {
    let file = label_column.iter().fold(table.apply(Csv::read(path)?)?, |file, column| file.label(column));
    let table = ignore_column.iter().fold(file, |file, column| file.ignore(column)).regression()?;
    Ok(table.rows().map(|(features, target)| [features, &[target]].concat()).collect())
}

fn made_up(rng: &mut HostRng) -> Row {
    let [a, b, c, noise] = [(); 4].map(|()| rng.random_range(-1.0..1.0f32));
    vec![a, b, c, 50.0 + 10.0 * a + 8.0 * b * c + noise]
}

/// Scales by the training rows alone, so that nothing held out leaks in. Returns the deviation.
fn standardize(column: usize, train: &mut [Row], val: &mut [Row]) -> f32 {
    let (mean, deviation) = mean_and_deviation(&train.iter().map(|row| row[column]).collect::<Vec<_>>());
    let deviation = if deviation > 0.0 { deviation } else { 1.0 };
    train.iter_mut().chain(val).for_each(|row| row[column] = (row[column] - mean) / deviation);
    deviation
}

fn mean_and_deviation(values: &[f32]) -> (f32, f32) {
    let count = values.len() as f32;
    let mean = values.iter().sum::<f32>() / count;
    (mean, (values.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / (count - 1.0)).sqrt())
}

fn main() -> Result<()> {
    let args @ Args { folds, .. } = Args::parse();
    ensure!(
        args.data.is_some() || args.table == TableArgs::default(),
        "the flags for a CSV file need --data"
    );
    let mut rng = HostRng::seed_from_u64(0);
    let mut rows = match &args.data {
        Some(path) => read(path, &args)?,
        None => (0..240).map(|_| made_up(&mut rng)).collect(),
    };
    ensure!(
        (2..=rows.len()).contains(&folds),
        "--folds {folds} is out of range; give 2 to the {} rows",
        rows.len()
    );
    // Files are often sorted, which would make the folds unlike each other.
    rows.shuffle(&mut rng);

    // More patient than the schedule, so that a lower rate gets its chance first.
    let stopping = EarlyStopping::min("val_loss").patience(6).min_delta(1e-4);
    let trainer = Trainer::builder().max_epochs(100).enable_progress_bar(false).enable_model_summary(false);
    let mut trainer = trainer.callback(stopping).callback(LearningRateMonitor::new()).build()?;
    let loader = |rows| Source::items(rows).collate(collate).batch_size(32);

    let (features, mut scores) = (rows[0].len() - 1, Vec::new());
    for fold in 0..folds {
        let mut train = rows.clone();
        let mut val: Vec<_> =
            train.drain(fold * rows.len() / folds..(fold + 1) * rows.len() / folds).collect();
        let units: Vec<_> = (0..=features).map(|column| standardize(column, &mut train, &mut val)).collect();
        let task = Regression { features, unit: units[features] };
        let data = Data::new().train(loader(train).shuffle()).val(loader(val));

        let fitted = trainer.fit(task, &data)?.uninterrupted()?;
        // `fitted.metrics` are the last epoch's, which early stopping has just found to be no better.
        let rmse = trainer.validate(task, "best", &data)?["val_rmse"];
        println!(
            "fold {fold}: RMSE {rmse:.3} after {} epochs ({})",
            fitted.progress.epoch(),
            fitted.stop_reason
        );
        scores.push(rmse as f32);
    }
    let (mean, deviation) = mean_and_deviation(&scores);
    println!("RMSE {mean:.3} ± {deviation:.3} over {folds} folds");
    Ok(())
}
