//! The options that the examples share for fine-tuning a transformer, and for exporting it.

use std::path::PathBuf;

use burn::tensor::FloatDType;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use fulmen::models::{Architecture, Exporter, Lora, Pretrained};
use fulmen::options::Options;
use fulmen::prelude::*;
use fulmen::{Error, Stage, StopReason};
use serde::{Deserialize, Serialize};

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub(crate) struct TuningArgs {
    /// The learning rate, which falls to 0 along a line [default: 5e-5, or 3e-4 with --lora]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// Steps over which the rate first rises
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: u64,
    /// Train only LoRA adapters of this rank, and keep the frozen weights out of checkpoints
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    /// The linear layers to adapt, such as q_proj,k_proj [default: those of the queries and the values]
    #[arg(long, value_name = "LAYERS", value_delimiter = ',')]
    #[serde(default)]
    lora_targets: Vec<String>,
    /// QLoRA: keep the frozen linear layers in 8 bits
    #[arg(long)]
    #[serde(default)]
    quantize: bool,
    /// After `fit`, write the model here for transformers, with any adapters merged
    #[arg(long, value_name = "FOLDER")]
    export: Option<PathBuf>,
    /// After `fit`, write only the adapters here, for PEFT
    #[arg(long, value_name = "FOLDER")]
    export_adapters: Option<PathBuf>,
    /// The type of the exported weights
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    export_dtype: ExportType,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ExportType {
    F32,
    Bf16,
    F16,
}

impl TuningArgs {
    pub(crate) fn set_defaults(&self, options: &mut Options) {
        options.checkpoint_frozen_weights = self.lora.is_none();
    }
}

/// A pretrained model, and how it is to be trained.
pub(crate) struct Tuning {
    pretrained: Pretrained,
    args: TuningArgs,
}

impl Tuning {
    pub(crate) fn new(pretrained: Pretrained, args: &TuningArgs) -> Result<Self> {
        let refuse = |message: &str| Err(Error::Config(message.to_owned()).into());
        if args.lora.is_none()
            && (args.quantize || args.export_adapters.is_some() || !args.lora_targets.is_empty())
        {
            return refuse("quantize, lora_targets and export_adapters are for adapters; add --lora RANK");
        }
        if let Some((merged, adapters)) = args.export.as_ref().zip(args.export_adapters.as_ref())
            && (merged.starts_with(adapters) || adapters.starts_with(merged))
        {
            return refuse("export and export_adapters overlap; give each a folder of its own");
        }
        Ok(Self { pretrained, args: args.clone() })
    }

    /// For `setup`, by when the run folder exists, which an export must not replace.
    pub(crate) fn check_exports(&self, ctx: &Context) -> Result<()> {
        let mut folders = self.args.export.iter().chain(&self.args.export_adapters);
        let is_due = ctx.stage() == Stage::Fit && ctx.is_global_zero();
        if is_due { folders.try_for_each(|folder| self.exporter(folder).check()) } else { Ok(()) }
    }

    pub(crate) fn model<M: Architecture>(&self, device: &Device) -> Result<M> {
        self.adapted(self.pretrained.load(device)?)
    }

    pub(crate) fn architecture<M: Architecture>(&self, device: &Device) -> Result<M> {
        self.adapted(self.pretrained.init(device)?)
    }

    fn adapted<M: Architecture>(&self, model: M) -> Result<M> {
        let Some(rank) = self.args.lora else { return Ok(model) };
        let lora = Lora::new(rank).targets(&self.args.lora_targets);
        let in_8_bits = QuantScheme::default().with_value(QuantValue::Q8S).per_block([16], ScaleDtype::F32);
        if self.args.quantize { lora.quantized(in_8_bits) } else { lora }.apply(model)
    }

    /// AdamW as transformers' `Trainer` sets it up. A run with no last step keeps its rate.
    pub(crate) fn optimization(&self, plan: &Plan) -> Result<Optimization> {
        let lr = self.args.lr.unwrap_or(if self.args.lora.is_some() { 3e-4 } else { 5e-5 });
        let adamw = Optimization::adamw(lr).weight_decay(0.0).warmup(self.args.warmup);
        Ok(plan.estimated_stepping_batches()?.finite().into_iter().fold(adamw, Optimization::linear_decay))
    }

    /// For `on_fit_end`. A trial run exports nothing, and nor does one that a signal has stopped.
    pub(crate) fn export<M: Architecture>(&self, ctx: &Context) -> Result<()> {
        if !ctx.is_global_zero()
            || ctx.options().fast_dev_run > 0
            || matches!(ctx.stop_reason(), Some(StopReason::Signal(_)))
        {
            return Ok(());
        }
        let model = &ctx.sharded_model::<M>().expect("it is the task's model");
        if let Some(folder) = &self.args.export {
            self.exporter(folder).merged(model)?;
            tracing::info!("exported the model to {}", folder.display());
        }
        if let Some(folder) = &self.args.export_adapters {
            self.exporter(folder).adapters(model)?;
            tracing::info!("exported the adapters to {}", folder.display());
        }
        Ok(())
    }

    fn exporter(&self, folder: &PathBuf) -> Exporter {
        self.pretrained.export(folder).dtype(match self.args.export_dtype {
            ExportType::F32 => FloatDType::F32,
            ExportType::Bf16 => FloatDType::BF16,
            ExportType::F16 => FloatDType::F16,
        })
    }
}

/// `wanted`, unless the model cannot take so many tokens. The default shrinks to fit.
pub(crate) fn context(pretrained: &Pretrained, wanted: Option<usize>) -> Result<usize> {
    let most = pretrained.config().max_positions()?;
    match wanted.unwrap_or(most.min(128)) {
        context if (1..=most).contains(&context) => Ok(context),
        context => Err(Error::Config(format!(
            "context = {context} is out of range; this model takes 1 to {most} tokens"
        ))
        .into()),
    }
}
