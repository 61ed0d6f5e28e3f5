//! Weights go in and out whole, whatever the kind of parameter.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use burn::module::{Lora, Param, QLora, Quantizer, Reparameterization, Reparameterizer};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::store::{ModuleStore, SafetensorsStore, bridge};
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, FloatDType, Tolerance};
use fulmen::TrainerBuilder;
use fulmen::callbacks::WeightAveraging;
use fulmen::checkpoint::{Checkpoint, Export, Load, export_for_pytorch};
use fulmen::prelude::*;

use crate::support::*;

/// A file as burn-store reads it.
fn read(file: &Path) -> BTreeMap<String, TensorData> {
    let mut store = SafetensorsStore::from_file(file);
    let tensors = store.get_all_tensors().unwrap().iter();
    tensors.map(|(name, tensor)| (name.clone(), bridge::to_data(tensor).unwrap())).collect()
}

fn linear([inputs, outputs]: [usize; 2], layout: LinearLayout, device: &Device) -> Linear {
    LinearConfig::new(inputs, outputs).with_layout(layout).init(device)
}

fn fitting(model: impl Fn(&Device) -> Linear + Send + Sync + 'static) -> Script<Linear> {
    Script::new(model, |layer: &Linear, batch, step| {
        let [inputs, _] = layer.weight.dims();
        let x = (Tensor::arange(0..inputs as i64, step.device()).float() + batch[0] as f32).sin();
        Ok((layer.forward(x.cast(step.dtype()).unsqueeze::<2>()) - 1).square().mean().into())
    })
    .optimized(|| Optimization::adam(0.05))
}

fn in_folder(dir: &Path) -> TrainerBuilder {
    silent().run_dir(dir).resume("auto")
}

fn quantized(layer: Linear, scheme: QuantScheme) -> Linear {
    let mut quantizer = Quantizer::new(Calibration::MinMax, scheme);
    quantizer.set_param_group(burn::module::ParamGroup::from_path("weight"));
    layer.apply_qlora(QLora::new(Lora::new(2, 3.0), quantizer))
}

#[test]
fn every_kind_of_linear_weight_resumes_exactly_and_exports_what_it_computes_with() -> Result<()> {
    use LinearLayout::{Col, Row};
    fn in_bits(value: QuantValue) -> QuantScheme {
        QuantScheme::default().with_value(value)
    }
    let kinds: [fn(&Device) -> Linear; _] = [
        |device| linear([2, 3], Col, device),
        |device| linear([3, 3], Col, device),
        |device| linear([3, 3], Row, device).apply_lora(Lora::new(2, 3.0)),
        |device| linear([2, 3], Col, device).apply_lora(Lora::new(2, 0.7)),
        |device| quantized(linear([3, 8], Row, device), in_bits(QuantValue::Q8S)),
        |device| {
            quantized(linear([3, 16], Row, device), in_bits(QuantValue::Q4S).per_block([8], ScaleDtype::F32))
        },
    ];
    for (index, (kind, saves_frozen)) in
        kinds.into_iter().flat_map(|kind| [(kind, true), (kind, false)]).enumerate()
    {
        let dir = tempfile::tempdir()?;
        let builder = || in_folder(dir.path()).checkpoint_frozen_weights(saves_frozen);
        builder().max_steps(2).build()?.fit(fitting(kind), numbers(5))?;
        let resumed = builder().max_steps(5).build()?.fit(fitting(kind), numbers(5))?;
        let unbroken = quiet().max_steps(5).build()?.fit(fitting(kind), numbers(5))?.model;
        assert_eq!(resumed.task.seen().len(), 3);
        let weight = unbroken.weight.val();
        assert_eq!(resumed.model.weight.val().into_data(), weight.to_data(), "{index}");

        let (file, other) = (dir.path().join("model"), dir.path().join("checkpoint"));
        export_for_pytorch(&unbroken, &file)?;
        let exported = read(&file);
        assert_eq!(Vec::from_iter(exported.keys()), ["bias", "weight"]);
        exported["weight"]
            .assert_approx_eq::<f32>(&weight.clone().transpose().into_data(), Tolerance::absolute(1e-6));
        let checkpoint = Checkpoint::open(dir.path().join("checkpoints/last"))?;
        if checkpoint.omitted_weights().len() == 0 {
            checkpoint.export_for_pytorch(&other)?;
            assert!(fs::read(&other)? == fs::read(&file)?, "{index}");
        } else {
            assert_fails(checkpoint.export_for_pytorch(&other), &["frozen weights, such as `bias`"]);
        }
        for (layout, is_lazy) in [(Row, false), (Row, true), (Col, false), (Col, true)] {
            let load = Load::from_path(&file).pytorch();
            let blank = linear(weight.dims(), layout, &Device::flex());
            let loaded = if is_lazy { load.lazy() } else { load }.into_model(blank)?.model;
            loaded
                .weight
                .val()
                .into_data()
                .assert_approx_eq::<f32>(&weight.to_data(), Tolerance::absolute(1e-6));
        }
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Gain {
    factor: Param<Tensor<1>>,
}

impl Reparameterization for Gain {
    const NAME: &str = "gain";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base * self.factor.val().unsqueeze()
    }
}

struct Amplify;

impl Reparameterizer for Amplify {
    type Reparam = Gain;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Gain>) {
        let factor = Param::from_data([3.0], &param.lazy_device());
        (param, Some(Gain { factor }))
    }
}

#[test]
fn a_reparameterization_of_the_users_is_exported_from_a_model_and_refused_from_a_checkpoint() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let task = fitting(|device| linear([1, 1], LinearLayout::Row, device).apply_reparameterization(Amplify));
    let (model, file) =
        (in_folder(dir.path()).max_steps(1).build()?.fit(task, numbers(1))?.model, dir.path().join("x"));
    export_for_pytorch(&model, &file)?;
    assert_eq!((read(&file).len(), &read(&file)["weight"]), (2, &model.weight.val().into_data()));
    let checkpoint = Checkpoint::open(dir.path().join("checkpoints/last"))?;
    assert_fails(checkpoint.export_for_pytorch(&file), &["`gain`", "load_into"]);
    Ok(())
}

fn pair([a, b]: [f32; 2]) -> Pair {
    Pair { a: Param::from_data([a], &Device::flex()), b: Param::from_data([b], &Device::flex()) }
}

#[test]
fn a_tied_weight_loads_from_either_name_and_never_from_two_values() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (file, tied) = (dir.path().join("x"), || {
        let a = Param::from_data([0.0], &Device::flex());
        Pair { b: a.clone(), a }
    });
    for absent in ["a", "b"] {
        Export::from_model(&pair([5.0, 5.0])).skip(absent).to_file(&file)?;
        for load in [Load::from_path(&file), Load::from_path(&file).partial(), Load::from_path(&file).lazy()]
        {
            let loaded = load.into_model(tied())?;
            assert_eq!((loaded.model.values(), loaded.missing.len()), ([5.0, 5.0], 0));
            assert_eq!(loaded.model.a.id, loaded.model.b.id);
        }
    }
    export_for_pytorch(&pair([5.0, 6.0]), &file)?;
    assert_fails(Load::from_path(&file).into_model(tied()), &["`a` and `b` differ", "tied"]);
    assert_fails(Load::from_path(&file).rename("a", "b").into_model(tied()), &["would both be `b`"]);
    Ok(())
}

#[test]
fn a_cloned_batch_norm_layer_keeps_the_statistics_of_each_use() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let model = |device: &Device| vec![BatchNormConfig::new(1).init(device); 2];
    let task = Script::new(model, |norms: &Vec<BatchNorm>, _, step| {
        let x = Tensor::<2>::from_floats([[1.0], [3.0]], step.device());
        Ok((norms[0].forward(x.clone()) + norms[1].forward(x * 5)).square().mean().into())
    });
    let means = |norms: Vec<BatchNorm>| {
        Vec::from_iter(norms.valid().iter().map(|it| it.running_mean.value().into_scalar::<f32>()))
    };
    in_folder(dir.path()).max_steps(2).build()?.fit(task.clone(), numbers(9))?;
    let resumed = in_folder(dir.path()).max_steps(4).build()?.fit(task.clone(), numbers(9))?.model;
    let unbroken = means(quiet().max_steps(4).build()?.fit(task, numbers(9))?.model);
    assert!(unbroken[0] < unbroken[1]);
    assert_eq!(means(resumed), unbroken);
    Ok(())
}

#[test]
fn layouts_and_names_are_set_by_pattern_both_ways() -> Result<()> {
    let (dir, device) = (tempfile::tempdir()?, Device::flex());
    let blank =
        || vec![linear([2, 3], LinearLayout::Row, &device), linear([3, 3], LinearLayout::Col, &device)];
    let (model, file) = (blank(), dir.path().join("x"));
    let weights =
        |layers: &[Linear]| Vec::from_iter(layers.iter().map(|layer| layer.weight.val().into_data()));
    Export::from_model(&model).rename("*.weight", "h.*.w").transposed("h", false).to_file(&file)?;
    assert_eq!([&read(&file)["h.0.w"], &read(&file)["h.1.w"]], [&weights(&model)[0], &weights(&model)[1]]);
    assert!(String::from_utf8_lossy(&fs::read(&file)?).contains(r#""__metadata__":{"format":"pt"}"#));

    let load = || Load::from_path(&file).pytorch().rename("h.*.w", "*.weight");
    assert_eq!(weights(&load().transposed("h", false).into_model(blank())?.model), weights(&model));
    assert_fails(
        load().into_model(blank()),
        &["`h.0.w` has shape [2, 3] in the file", "transposed(pattern, false)"],
    );
    assert_fails(load().transposed("hh", false).into_model(blank()), &["`hh`", "matches no tensor"]);
    assert_refused(Export::from_model(&model).transposed("h", false).to_file(&file), &["matches no tensor"]);
    Ok(())
}

#[test]
fn shards_of_16_bit_weights_load_from_their_folder() -> Result<()> {
    let dir = tempfile::tempdir()?;
    for dtype in [FloatDType::F16, FloatDType::BF16] {
        Export::from_model(&pair([9.0, 9.0])).to_shards(dir.path(), 8)?;
        Export::from_model(&pair([1.5, -3.0])).dtype(dtype).to_shards(dir.path(), 3)?;
        assert_eq!(read(&dir.path().join("model-00002-of-00002.safetensors"))["b"].dtype(), dtype.into());
        let loaded = Load::from_path(dir.path()).pytorch().into_model(pair([0.0, 0.0]))?.model;
        assert_eq!((loaded.values(), loaded.a.dtype()), ([1.5, -3.0], DType::F32));
    }
    Ok(())
}

#[test]
fn a_resumed_run_does_not_read_lazy_weights_that_it_replaces() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let task = |is_truncated| {
        let file = dir.path().join("base");
        export_for_pytorch(&pair([4.0, 7.0]), &file).unwrap();
        steady().with_model(move |_| {
            let model = Load::from_path(&file).lazy().into_model(pair([0.0, 0.0])).unwrap().model;
            if is_truncated {
                fs::write(&file, "").unwrap();
            }
            model
        })
    };
    let run =
        |steps: u64, task| in_folder(&dir.path().join("run")).max_steps(steps).build()?.fit(task, numbers(9));
    assert_fails(run(1, task(true)), &["cannot read `a`"]);
    run(1, task(false))?;
    assert_eq!(run(3, task(true))?.model.values(), [1.0, 7.0]);
    Ok(())
}

/// `b` starts frozen at `base`, and has a gradient of 1 whenever it is not.
fn on_base(base: f32) -> Script {
    script(|pair, _, _| Ok((pair.a.val() + pair.b.val()).into())).with_model(move |device| Pair {
        a: Param::from_data([0.0], device),
        b: Param::from_data([base], device).set_require_grad(false),
    })
}

#[test]
fn only_frozen_weights_that_never_changed_stay_out_of_checkpoints() -> Result<()> {
    type Change = fn(&mut Context) -> Result<(), fulmen::Error>;
    let changes: [(Change, f32, usize); _] = [
        (|_| Ok(()), 7.0, 1),
        (|ctx| if ctx.progress().global_step() == 1 { ctx.unfreeze("b") } else { ctx.freeze("b") }, 6.0, 0),
        (
            |ctx| {
                let mut weights = ctx.weights();
                weights.set("b", Tensor::from_floats([2.0], ctx.device()))?;
                ctx.set_weights(&weights);
                Ok(())
            },
            2.0,
            0,
        ),
    ];
    for (change, expected, omitted) in changes {
        let dir = tempfile::tempdir()?;
        let builder = || in_folder(dir.path()).checkpoint_frozen_weights(false);
        builder()
            .max_steps(3)
            .callback(each_step(move |ctx, _| Ok(change(ctx)?)))
            .build()?
            .fit(on_base(7.0), numbers(9))?;
        // The second resume is from a checkpoint that a resumed run wrote.
        for steps in [4, 5] {
            let model = builder().max_steps(steps).build()?.fit(on_base(7.0), numbers(9))?.model;
            assert_eq!(model.values(), [-(steps as f32), expected]);
            assert_eq!(
                Checkpoint::open(dir.path().join("checkpoints/last"))?.omitted_weights().len(),
                omitted
            );
        }
    }
    Ok(())
}

#[test]
fn an_average_leaves_the_frozen_weights_out_too() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |builder: TrainerBuilder, steps: u64| {
        let builder = builder.checkpoint_frozen_weights(false).max_steps(steps);
        builder.build()?.fit(on_base(7.0), numbers(9)).map(|fitted| fitted.model.values())
    };
    let ema = WeightAveraging::ema(0.5);
    run(in_folder(dir.path()).callback(ema.clone()), 2)?;
    let saved = read(&dir.path().join("checkpoints/last/state.safetensors"));
    assert_eq!(Vec::from_iter(saved.keys()), ["callback/WeightAveraging/state.a"]);

    let resumed = run(in_folder(dir.path()).callback(ema.clone().save_as("average")), 4)?;
    assert_eq!([resumed, run(quiet().callback(ema), 4)?], [[-3.125, 7.0]; 2]);
    let average = Checkpoint::open(dir.path().join("checkpoints/average"))?;
    assert_eq!(Vec::from_iter(average.omitted_weights()), ["b"]);
    assert_eq!(average.load_into(pair([0.0, 7.0]))?.values(), [-3.125, 7.0]);
    Ok(())
}

/// A quantized weight with an adapter, and a frozen bias that a checkpoint can leave out.
fn version_2_model(bias: f32, device: &Device) -> Linear {
    let weight = Param::from_data([[1.0, -2.0, 0.5, 4.0], [0.25, 3.0, -1.0, 2.0]], device);
    let layer = Linear { weight, bias: Some(Param::from_data([bias; 4], device)) };
    quantized(layer, QuantScheme::default().with_value(QuantValue::Q8S))
}

#[test]
fn checkpoints_of_format_version_2_resume() -> Result<()> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/trainer/fixtures/checkpoint-v2");
    let run = |builder: TrainerBuilder, bias| {
        builder.max_steps(6).build()?.fit(fitting(move |device| version_2_model(bias, device)), numbers(9))
    };
    let (root, unbroken) = (tempfile::tempdir()?, run(quiet(), 0.5)?.model.weight.val().into_data());
    let from = |name: &str| silent().default_root_dir(root.path()).resume(fixtures.join(name));
    for name in ["whole", "without-base"] {
        let resumed = run(from(name), 0.5)?;
        assert_eq!(resumed.task.seen().len(), 3);
        // Only close, because the fixture may come from a processor that rounds differently.
        resumed.model.weight.val().into_data().assert_approx_eq::<f32>(&unbroken, Tolerance::absolute(1e-5));
    }
    assert_fails(run(from("without-base"), 0.6), &["other values for `bias`", "same base"]);

    let load = |name: &str, bias| {
        let loaded = Checkpoint::open(fixtures.join(name))?.load_into(version_2_model(bias, &Device::flex()));
        loaded.map(|model| model.weight.val().into_data())
    };
    assert_eq!(load("without-base", 0.5)?, load("whole", 0.6)?);
    assert_fails(load("without-base", 0.6), &["same base"]);
    Ok(())
}
