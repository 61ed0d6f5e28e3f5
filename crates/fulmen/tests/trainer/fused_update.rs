//! The CPU defers widening, scaling and clipping to its optimizer's pass, and keeps bf16 copies of the weights.
//! None of that may show.

use burn::module::Param;
use burn::optim::RmsPropConfig;
use burn::tensor::{DType, FloatDType};
use fulmen::options::ClipAlgorithm;
use fulmen::options::Precision::{Mixed16, MixedBf16, True32, TrueBf16};
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat, StepReport, Tensors, TrainerBuilder};

use crate::support::noisy::{Net, assert_close, values};
use crate::support::*;

/// The CPU with burn's own operations and optimizers.
struct Unfused;

impl Accelerator for Unfused {
    fn name(&self) -> &str {
        "unfused"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Cores(2)
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(Self))
    }
}

impl Processor for Unfused {
    fn device(&self) -> Device {
        Device::flex()
    }
}

/// On different steps it reads the gradients, changes them, changes the weights, and freezes a layer.
#[derive(Default)]
struct Meddler {
    seen: Vec<f32>,
}

impl Callback for Meddler {
    fn on_before_optimizer_step(&mut self, ctx: &mut Context, gradients: &mut Tensors) -> Result<()> {
        match ctx.progress().global_step() {
            1 | 2 => {
                for (_, gradient) in gradients.iter() {
                    assert_eq!(gradient.dtype(), DType::F32);
                    self.seen.extend(gradient.clone().try_into_vec_as::<f32>()?);
                }
            }
            3 => gradients.set("output.bias", gradients.get("output.bias").unwrap().clone() * 3.0)?,
            4 => gradients.update(|_, gradient| gradient * 0.7),
            _ => {}
        }
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        match ctx.progress().global_step() {
            2 | 7 => {
                let mut weights = ctx.weights();
                weights.update(|_, weight| weight * 0.9);
                ctx.set_weights(&weights);
            }
            6 => ctx.freeze("input")?,
            8 => ctx.unfreeze("input")?,
            _ => {}
        }
        Ok(())
    }
}

/// The weights and the gradients that a hook saw. Items weigh differently, so the gradient has to be scaled.
fn train(builder: TrainerBuilder, optimization: fn() -> Optimization) -> Result<Vec<f32>> {
    let task = Script::new(
        |device| Net::new(6, 0.3, device),
        |net, batch, step| Ok(Loss::mean_over(net.loss(&batch, step.device()), 2 + batch[0] % 3)),
    );
    let builder = builder.enable_logging(false).enable_checkpointing(false).enable_progress_bar(false);
    let mut trainer =
        builder.enable_model_summary(false).max_steps(10).callback(Meddler::default()).build()?;
    let fitted = trainer.fit(task.optimized(optimization), numbers(200).batch_size(4))?;
    Ok([values(&fitted.model), trainer.callback::<Meddler>().unwrap().seen.clone()].concat())
}

const OPTIMIZATIONS: [fn() -> Optimization; 3] = [
    || Optimization::adamw(0.05),
    || Optimization::sgd(0.1).momentum(0.9).weight_decay(0.01),
    || Optimization::new(RmsPropConfig::new().build(), 0.01),
];

#[test]
fn it_gives_the_bits_of_burns_operations() -> Result<()> {
    let layouts: [fn(TrainerBuilder) -> TrainerBuilder; 3] = [
        |it| it.devices(1),
        |it| it.devices(1).accumulate_grad_batches(2),
        |it| it.strategy("dp").devices(2),
    ];
    for precision in [True32, MixedBf16, TrueBf16, Mixed16] {
        for (index, (layout, optimization)) in
            layouts.into_iter().flat_map(|it| OPTIMIZATIONS.map(|other| (it, other))).enumerate()
        {
            let [fused, unfused] =
                [Trainer::builder(), Trainer::builder().custom_accelerator(Unfused)].map(|builder| {
                    let clipping =
                        builder.gradient_clip_val(0.3).gradient_clip_algorithm(ClipAlgorithm::Value);
                    train(layout(clipping).precision(precision), optimization)
                });
            assert_eq!(fused?, unfused?, "{precision}, case {index}");
        }
    }
    Ok(())
}

#[test]
fn clipping_by_norm_differs_only_by_the_order_of_its_sum() -> Result<()> {
    for optimization in OPTIMIZATIONS {
        let [fused, unfused] =
            [Trainer::builder(), Trainer::builder().custom_accelerator(Unfused)].map(|builder| {
                train(builder.devices(1).accumulate_grad_batches(2).gradient_clip_val(0.2), optimization)
            });
        assert_close(&fused?, &unfused?);
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Unusual {
    trained: Param<Tensor<1>>,
    tied: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    /// It has the id of `frozen`, and other values.
    negated: Param<Tensor<1>>,
    empty: Param<Tensor<2>>,
}

#[test]
fn every_use_of_a_weight_has_its_own_rounded_value() -> Result<()> {
    let model = |device: &Device| {
        let (trained, frozen) =
            (Param::from_data([0.0], device), Param::from_data([1.001], device).set_require_grad(false));
        let (negated, empty) =
            (frozen.clone().map(|it: Tensor<1>| -it), Param::from_tensor(Tensor::zeros([0, 3], device)));
        Unusual { tied: trained.clone(), trained, frozen, negated, empty }
    };
    let task = Script::new(model, |model, _, step| {
        let found = [&model.trained, &model.tied, &model.frozen, &model.negated]
            .map(|it| it.val().into_scalar::<f32>());
        let trained = -2.0 * step.progress().global_step() as f32;
        assert_eq!((found, model.empty.val().dtype()), ([trained, trained, 1.0, -1.0], DType::BF16));
        Ok((model.trained.val() + model.tied.val()).cast(FloatDType::F32).into())
    });
    let fitted = quiet().precision(MixedBf16).max_steps(3).build()?.fit(task, numbers(3))?;
    assert_eq!(fitted.model.tied.val().into_scalar::<f32>(), -6.0);
    Ok(())
}
