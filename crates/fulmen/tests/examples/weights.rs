//! Weights go to plain burn and to PyTorch, and come from PyTorch.

#[path = "../../examples/classify/model.rs"]
#[allow(dead_code, reason = "one of its two networks is enough")]
mod model;

use std::fs;
use std::path::Path;
use std::process::Command;

use burn::module::{ModuleMapper, Param};
use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::gru::{Gru, GruConfig};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{
    BatchNorm, BatchNormConfig, BiLstm, BiLstmConfig, Embedding, EmbeddingConfig, InstanceNorm,
    InstanceNormConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout, Lstm, LstmConfig,
    PRelu, PReluConfig,
};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::{Distribution, Tolerance};
use fulmen::checkpoint::{Export, Load, export_for_pytorch};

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

/// The layers whose tensors PyTorch names or packs in its own way.
#[derive(Module, Debug)]
struct Packed {
    attention: MultiHeadAttention,
    lstm: Lstm,
    both_ways: BiLstm,
    gru: Gru,
    instance_norm: InstanceNorm,
    prelu: PRelu,
    by_column: Linear,
}

impl Packed {
    fn new(device: &Device) -> Self {
        Self {
            attention: MultiHeadAttentionConfig::new(4, 2).init(device),
            lstm: LstmConfig::new(4, 3, true).init(device),
            both_ways: BiLstmConfig::new(3, 2, true).init(device),
            gru: GruConfig::new(4, 4, true).init(device),
            instance_norm: InstanceNormConfig::new(5).init(device),
            prelu: PReluConfig::new().with_num_parameters(5).init(device),
            by_column: LinearConfig::new(4, 4).with_layout(LinearLayout::Col).init(device),
        }
    }

    fn forward(&self, device: &Device) -> Tensor<2> {
        let x = Tensor::arange(0..40, device).float().sin().reshape([2, 5, 4]);
        let x = self.attention.forward(MhaInput::self_attn(x.clone())).context + x;
        let x = self.gru.forward(self.both_ways.forward(self.lstm.forward(x, None).0, None).0, None);
        self.by_column.forward(self.prelu.forward(self.instance_norm.forward(x))).flatten(1, 2)
    }
}

#[test]
#[ignore = "needs python3 with torch and safetensors"]
fn packed_layers_go_both_ways_with_pytorch() {
    let (scratch, device) = (Scratch::new(), Device::flex());
    let (model, file) = (Packed::new(&device).map(&mut Perturb), scratch.path("packed.safetensors"));
    export_for_pytorch(&model, &file).unwrap();
    let theirs = pytorch_outputs("packed", &file);
    assert_close(model.forward(&device), &theirs);

    // A file may also have the parts apart, under burn's names.
    let apart = scratch.path("apart.safetensors");
    Export::from_model(&model).unpacked().to_file(&apart).unwrap();
    assert!(String::from_utf8_lossy(&fs::read(&apart).unwrap()).contains("attention.query.weight"));
    for file in [file, apart] {
        let loaded = Load::from_path(file).pytorch().into_model(Packed::new(&device)).unwrap().model;
        assert_close(loaded.forward(&device), &theirs);
    }
}
