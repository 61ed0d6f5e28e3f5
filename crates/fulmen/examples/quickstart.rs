//! Learns to read handwritten digits: `cargo run --release -p fulmen --example quickstart`.

use burn::nn::{Linear, LinearConfig, loss::CrossEntropyLoss};
use burn::tensor::activation::relu;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::{files::Csv, loggers::TensorBoardLogger, prelude::*};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

struct Classifier;

impl Task for Classifier {
    type Model = (Linear, Linear);
    type Batch = (Tensor<2>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((LinearConfig::new(64, 128).init(device), LinearConfig::new(128, 10).init(device)))
    }

    fn configure_optimizers(&self, _: &Self::Model, plan: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(1e-2).cosine(plan.estimated_stepping_batches()?))
    }

    fn training_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<Loss> {
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits(net, x), y);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<()> {
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits(net, x), y));
        Ok(())
    }
}

fn logits((hidden, output): &(Linear, Linear), pixels: Tensor<2>) -> Tensor<2> {
    output.forward(relu(hidden.forward(pixels / 16)))
}

fn collate(rows: Vec<(Vec<f32>, i32)>, device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let (pixels, labels): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let pixels = TensorData::new(pixels.concat(), [labels.len(), 64]);
    (Tensor::from_data(pixels, device), Tensor::from_data(&labels[..], device))
}

fn main() -> Result<()> {
    let digits = Csv::from_bytes("the digits", include_bytes!("common/digits.csv.gz"))?.classification()?;
    let mut train: Vec<_> = digits.rows().map(|(pixels, label)| (pixels.to_vec(), label as i32)).collect();
    let val = train.split_off(1500);
    let loader = |rows| Source::items(rows).collate(collate).batch_size(32);

    let mut trainer = Trainer::builder().max_epochs(10).logger(TensorBoardLogger::new()).build()?;
    let fitted = trainer.fit(Classifier, (loader(train).shuffle(), loader(val)))?;
    println!("validation accuracy: {:.3}", fitted.metrics["val_acc"]);
    Ok(())
}
