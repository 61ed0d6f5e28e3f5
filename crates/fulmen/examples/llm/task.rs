//! Predicting the next token.

use fulmen::models::{AutoCausalLm, CausalLm, Tokenizer};
use fulmen::prelude::*;

use crate::corpus::Batch;
use crate::tuning::Tuning;

pub(crate) struct NextToken {
    tuning: Tuning,
    sample: Sample,
    sampled_at: Option<u64>,
}

/// What the model is asked to write, to show how it changes.
pub(crate) struct Sample {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) prompt: Vec<u32>,
    pub(crate) length: usize,
    pub(crate) end_tokens: Vec<u32>,
}

impl NextToken {
    pub(crate) fn new(tuning: Tuning, sample: Sample) -> Self {
        Self { tuning, sample, sampled_at: None }
    }

    fn log_sample(&mut self, ctx: &mut Context) -> Result<()> {
        let (Sample { tokenizer, prompt, length, end_tokens }, step) =
            (&self.sample, ctx.progress().global_step());
        if *length == 0 || !ctx.is_global_zero() || self.sampled_at.replace(step) == Some(step) {
            return Ok(());
        }
        let model = ctx.sharded_model::<AutoCausalLm>().expect("it is the task's model");
        // A pipeline has its stages on several devices.
        let written = model.to_device(ctx.device()).generate(prompt, *length, end_tokens, ctx.device())?;
        let text = tokenizer.decode(&[prompt.clone(), written].concat())?;
        tracing::info!("sample at step {step}: {text:?}");
        ctx.log_text("sample", text);
        Ok(())
    }
}

impl Task for NextToken {
    type Model = AutoCausalLm;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<AutoCausalLm> {
        self.tuning.model(device)
    }

    fn configure_architecture(&self, device: &Device) -> Result<AutoCausalLm> {
        self.tuning.architecture(device)
    }

    fn configure_stages(&self, model: &AutoCausalLm) -> Option<Stages<AutoCausalLm, Batch>> {
        Some(model.stages(|batch: &Batch| batch.inputs.clone()))
    }

    fn configure_optimizers(&self, _: &AutoCausalLm, plan: &Plan) -> Result<Optimization> {
        self.tuning.optimization(plan)
    }

    fn training_step(&self, model: &AutoCausalLm, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = model.loss(step.run_stages()?, batch.targets).mean;
        step.log("train_loss", &loss);
        step.count("tokens", batch.count as u64);
        // Every target counts the same, however the batch is cut over devices.
        Ok(Loss::mean_over(loss, batch.count))
    }

    fn validation_step(&self, model: &AutoCausalLm, batch: Batch, step: &mut Step) -> Result<()> {
        let loss = model.loss(step.run_stages()?, batch.targets).mean;
        step.log("val_loss", loss).weight(batch.count as f64);
        Ok(())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for NextToken {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        self.tuning.check_exports(ctx)
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        if report.validates() { self.log_sample(ctx) } else { Ok(()) }
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        self.tuning.export::<AutoCausalLm>(ctx)?;
        // A scheduler's signal leaves little time.
        if matches!(ctx.stop_reason(), Some(fulmen::StopReason::Signal(_))) {
            Ok(())
        } else {
            self.log_sample(ctx)
        }
    }
}
