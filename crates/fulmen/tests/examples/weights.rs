//! Weights go to plain burn and to PyTorch, and come from PyTorch.

#[path = "../../examples/finetune/download.rs"]
mod download;
#[path = "../../examples/classify/model.rs"]
#[allow(dead_code, reason = "one of its two networks is enough")]
mod model;
#[path = "../../examples/finetune/resnet.rs"]
mod resnet;

use std::fs;
use std::path::Path;
use std::process::Command;

use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig,
};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::{Distribution, Tolerance};
use fulmen::checkpoint::{Load, export_for_pytorch};
use resnet::ResNet18;

use crate::process::{Scratch, idx};

#[test]
fn plain_burn_loads_the_weights_and_gets_the_logged_loss() {
    let (scratch, device) = (Scratch::new(), Device::flex());
    let (pixels, labels): (Vec<u8>, _) = ((0..64).map(|pixel| pixel * 4).collect(), [0, 1, 2, 1]);
    for split in ["train", "t10k"] {
        scratch.write(&format!("data/{split}-images-idx3-ubyte"), idx(&[4, 4, 4], &pixels));
        scratch.write(&format!("data/{split}-labels-idx1-ubyte"), idx(&[4], &labels));
    }
    scratch.run("classify --model cnn --data data --run-dir a --max-epochs 3");

    let mut net = model::Net::cnn([4, 4], 3, 0.0, &device);
    let outcome = net.load_from(&mut SafetensorsStore::from_file(scratch.weights_file("a"))).unwrap();
    assert_eq!((outcome.applied.len(), outcome.missing.len(), outcome.unused.len()), (8, 0, 0));
    let pixels = Tensor::<4>::from_data(TensorData::new(pixels, [4, 1, 4, 4]), &device) / 127.5 - 1;
    let loss =
        CrossEntropyLoss::new(None, &device).forward(net.forward(pixels), Tensor::from_data(labels, &device));
    assert!((loss.into_scalar::<f64>() - scratch.metric("a", "val_loss")).abs() < 1e-6);
}

#[test]
fn finetuning_trains_the_head_and_leaves_the_backbone_as_it_was() {
    let (scratch, device) = (Scratch::new(), Device::flex());
    export_for_pytorch(&ResNet18::new(&device), scratch.path("random.safetensors")).unwrap();
    scratch.write("a.csv", "0,0,0,0,dark\n9,9,9,9,light\n".repeat(5));
    scratch.run(
        "finetune --weights random.safetensors --data a.csv --run-dir a --max-epochs 2 --log-every-n-steps 1",
    );
    let metrics = scratch.read("a/metrics.csv");
    let column = metrics.lines().next().unwrap().split(',').position(|name| name == "val_loss").unwrap();
    let losses: Vec<_> = metrics.lines().skip(1).map(|row| row.split(',').nth(column).unwrap()).collect();
    assert!(losses.len() == 2 && losses[0] != losses[1], "{metrics}");

    let load = Load::from_path(scratch.weights_file("a")).skip("head").rename("backbone", "");
    export_for_pytorch(&load.into_model(ResNet18::new(&device)).unwrap().model, scratch.path("after"))
        .unwrap();
    assert!(
        fs::read(scratch.path("random.safetensors")).unwrap() == fs::read(scratch.path("after")).unwrap()
    );

    scratch.refuses("finetune --weights a.csv", 1, &["a.csv"]);
}

#[test]
#[ignore = "needs curl and Hugging Face"]
fn finetuning_reads_digits_after_a_few_steps_with_resnet18() {
    let scratch = Scratch::new();
    scratch.run("finetune --run-dir a --max-epochs 1 --limit-train-batches 20 --limit-val-batches 4");
    assert!(scratch.metric("a", "val_acc") > 0.7, "{}", scratch.summary("a"));
}

/// The outputs of one of `outputs.py`'s models with the weights in `file`.
fn pytorch_outputs(model: &str, file: &Path) -> TensorData {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/examples/outputs.py");
    let output = Command::new("python3").arg(script).arg(model).arg(file).output().expect("python3 runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Vec<f32>>(&output.stdout).unwrap().as_slice().into()
}

fn assert_close(ours: Tensor<2>, theirs: &TensorData) {
    ours.flatten::<1>(0, 1).into_data().assert_approx_eq::<f32>(theirs, Tolerance::absolute(1e-4));
}

#[derive(Module, Debug)]
struct Mixed {
    embedding: Embedding,
    conv: Conv2d,
    batch_norm: BatchNorm,
    layer_norm: LayerNorm,
    square: Linear,
    output: Linear,
}

impl Mixed {
    fn forward(&self, device: &Device) -> Tensor<2> {
        let tokens = Tensor::arange(0..10, device).reshape([2, 5]);
        let maps =
            self.batch_norm.forward(self.conv.forward(self.embedding.forward(tokens).unsqueeze_dim(1)));
        self.output.forward(self.square.forward(self.layer_norm.forward(maps)).flatten(1, 3))
    }
}

/// Norm layers start as ones and zeros, which would hide a swap.
struct Perturb;

impl ModuleMapper for Perturb {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| values.random_like(Distribution::Uniform(0.0, 0.3)) + values)
    }
}

#[test]
#[ignore = "needs python3 with torch and safetensors"]
fn an_export_gives_the_same_outputs_with_pytorch() {
    let (scratch, device) = (Scratch::new(), Device::flex());
    let model = Mixed {
        embedding: EmbeddingConfig::new(10, 6).init(&device),
        conv: Conv2dConfig::new([1, 3], [2, 3]).init(&device),
        batch_norm: BatchNormConfig::new(3).init(&device),
        layer_norm: LayerNormConfig::new(4).init(&device),
        square: LinearConfig::new(4, 4).init(&device),
        output: LinearConfig::new(48, 2).init(&device),
    };
    let (model, file) = (model.map(&mut Perturb), scratch.path("mixed.safetensors"));
    export_for_pytorch(&model, &file).unwrap();
    assert_close(model.forward(&device), &pytorch_outputs("mixed", &file));
}

#[derive(Module, Debug)]
struct ImageNetHead {
    fc: Linear,
}

#[test]
#[ignore = "needs curl, Hugging Face, and python3 with torch and safetensors"]
fn imagenet_logits_are_the_same_with_pytorch_with_resnet18() {
    let (file, device) = (download::resnet18().unwrap(), Device::flex());
    let head = ImageNetHead { fc: LinearConfig::new(resnet::FEATURES, 1000).init(&device) };
    let head = Load::from_path(&file).pytorch().partial().into_model(head).unwrap().model;
    let image = (Tensor::arange(0..3 * 96 * 96, &device).remainder_scalar(251).float() / 125 - 1)
        .reshape([1, 3, 96, 96]);
    let features = ResNet18::pretrained(&file, &device).unwrap().forward(image);
    assert_close(head.fc.forward(features), &pytorch_outputs("resnet18", &file));
}
