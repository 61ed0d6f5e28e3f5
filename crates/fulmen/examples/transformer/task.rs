//! Predicting the next token.

use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use fulmen::StepReport;
use fulmen::kernels::{Tuned, linear_cross_entropy};
use fulmen::metrics::{Accuracy, Classes, Perplexity};
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};

use crate::corpus::{Batch, Vocabulary};
use crate::model::LanguageModel;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Architecture {
    /// Four layers over bytes
    Gpt,
    /// Twelve layers over bytes, sized for a GPU
    GptLarge,
    /// One small layer over words
    Fairscale,
}

pub(crate) struct NextToken {
    pub(crate) architecture: Architecture,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) context: usize,
}

/// A row of the output layer's input for each of the batch's targets.
fn features(batch: &Batch, step: &mut Step) -> Result<Tensor<2>> {
    let features = step.run_stages::<Tensor<2>>()?;
    Ok(match &batch.unpadded {
        Some(places) => features.select(0, places.clone()),
        None => features,
    })
}

/// The model computes in the run's precision, and the loss always in f32.
fn logits(model: &LanguageModel, batch: &Batch, step: &mut Step) -> Result<Tensor<2>> {
    Ok(model.output.tuned(features(batch, step)?).cast(FloatDType::F32))
}

impl Task for NextToken {
    type Model = LanguageModel;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<LanguageModel> {
        Ok(match self.architecture {
            Architecture::Gpt => LanguageModel::gpt(self.vocabulary.len(), self.context, [4, 256], device),
            Architecture::GptLarge => {
                LanguageModel::gpt(self.vocabulary.len(), self.context, [12, 768], device)
            }
            Architecture::Fairscale => LanguageModel::fairscale(self.vocabulary.len(), self.context, device),
        })
    }

    fn configure_stages(&self, model: &LanguageModel) -> Option<Stages<LanguageModel, Batch>> {
        let mut stages = Stages::with_input(|batch: &Batch, _| batch.inputs.clone())
            .stage("embedding", |model: &LanguageModel, tokens| Ok(model.embed(tokens)))
            .stage("positions", |model, x| Ok(model.place(x)));
        for layer in 0..model.layers() {
            stages =
                stages.stage(format!("encoder.layers.{layer}"), move |model, x| Ok(model.encode(layer, x)));
        }
        // The steps run on the last stage's device, and apply its layer: training does so together with the loss.
        Some(stages.stage("output", |_, x| Ok(x.flatten::<2>(0, 1))).build())
    }

    fn configure_optimizers(&self, _: &LanguageModel, _: &Plan) -> Result<Optimization> {
        Ok(match self.architecture {
            Architecture::Gpt => Optimization::adamw(1e-3),
            Architecture::GptLarge => Optimization::adamw(1e-4),
            Architecture::Fairscale => Optimization::adam(0.01),
        })
    }

    fn training_step(&self, model: &LanguageModel, batch: Batch, step: &mut Step) -> Result<Loss> {
        let ([tokens], features) = (batch.targets.dims(), features(&batch, step)?);
        let loss = linear_cross_entropy(&model.output, features, batch.targets);
        step.log("train_loss", &loss);
        step.count("tokens", tokens as u64);
        step.count("words", batch.words as u64);
        // Every token counts the same, however the batch is cut over devices.
        Ok(Loss::mean_over(loss, tokens))
    }

    fn validation_step(&self, model: &LanguageModel, batch: Batch, step: &mut Step) -> Result<()> {
        let ([tokens], logits) = (batch.targets.dims(), logits(model, &batch, step)?);
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), batch.targets.clone());
        step.log("val_loss", &loss).weight(tokens as f64);
        step.track("val_perplexity", Perplexity::default(), (loss, tokens));
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits, batch.targets));
        Ok(())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for NextToken {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        if let Some(tokens) = ctx.progress().counter("tokens").filter(|_| ctx.is_log_step()) {
            ctx.log("tokens", tokens as f64);
        }
        Ok(())
    }
}

impl Predict for NextToken {
    /// The likeliest successor of each token in a window, as text.
    type Output = String;

    fn predict_step(&self, model: &LanguageModel, batch: Batch, step: &mut Step) -> Result<Vec<String>> {
        let mut guesses = logits(model, &batch, step)?.argmax(1).try_into_vec_as::<u32>()?.into_iter();
        Ok(batch
            .lengths
            .iter()
            .map(|&length| self.vocabulary.decode(guesses.by_ref().take(length)))
            .collect())
    }
}
