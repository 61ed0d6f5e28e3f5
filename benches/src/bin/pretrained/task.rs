//! The task that fine-tunes each workload's model, and notes when its steps end.

use std::time::Instant;

use burn::nn::loss::CrossEntropyLoss;
use fulmen::StepReport;
use fulmen::models::{AutoCausalLm, Bert, CausalLm, Lora, Pretrained, ResNet};
use fulmen::prelude::*;

use crate::Workload;
use crate::data::Batch;

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one model")]
pub(crate) enum Model {
    Language(AutoCausalLm),
    Bert(Bert),
    ResNet(ResNet),
}

pub(crate) struct FineTune {
    pub(crate) workload: Workload,
    pub(crate) pretrained: Pretrained,
    /// Only the first rank keeps any.
    pub(crate) step_ends: Vec<Instant>,
    pub(crate) losses: Vec<f64>,
}

impl Task for FineTune {
    type Model = Model;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Model> {
        Ok(match self.workload {
            Workload::Gpt2 | Workload::Llama => Model::Language(self.pretrained.load(device)?),
            Workload::Lora => Model::Language(Lora::new(8).apply(self.pretrained.load(device)?)?),
            Workload::Bert => Model::Bert(self.pretrained.load(device)?),
            Workload::Resnet => Model::ResNet(self.pretrained.load(device)?),
        })
    }

    fn configure_optimizers(&self, _: &Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(5e-5))
    }

    fn training_step(&self, model: &Model, batch: Batch, step: &mut Step) -> Result<Loss> {
        let cross_entropy = CrossEntropyLoss::new(None, step.device());
        let loss = match (model, batch) {
            (Model::Language(model), Batch::Text(x, y)) => model.loss(model.hidden_states(x), y).mean,
            (Model::Bert(model), Batch::LabelledText(x, y)) => {
                let no_padding = x.clone().lower_scalar(0);
                cross_entropy.forward(model.forward(x, no_padding), y)
            }
            (Model::ResNet(model), Batch::Images(x, y)) => {
                cross_entropy.forward(model.forward(x.cast(step.dtype())), y)
            }
            _ => unreachable!("a model and its data are of one workload"),
        };
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for FineTune {
    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        self.losses.extend(report.read_loss());
        self.step_ends.extend(ctx.is_global_zero().then(Instant::now));
        Ok(())
    }
}
