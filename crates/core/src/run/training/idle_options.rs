//! Warns of options that cannot act in this `fit`.

use burn::tensor::FloatDType;

use super::Training;
use crate::options::ClipAlgorithm;

impl Training<'_> {
    pub(super) fn warn_of_idle_options(&self) {
        let (ctx, options) = (&self.run.ctx, &self.run.ctx.options);
        let rounds = options.precision.weight_dtype() != FloatDType::F32
            || ctx.engine.devices[0].rounds_stochastically;
        let validates = !self.validation_feeds.is_empty() || options.limit_val_batches.is_some();
        let no_validation = "there is no validation data";
        for (option, is_idle, reason) in [
            (
                "stochastic_rounding",
                options.stochastic_rounding && !rounds,
                "the weights are in f32; it needs the precision `16-true` or `bf16-true`",
            ),
            (
                "gradient_clip_algorithm",
                options.gradient_clip_algorithm != ClipAlgorithm::Norm && options.gradient_clip_val.is_none(),
                "gradient_clip_val is not set",
            ),
            (
                "sync_batchnorm",
                options.sync_batchnorm && !ctx.engine.model.layout().has_buffers(),
                "the model has no batch norm",
            ),
            (
                "bucket_cap_mb",
                options.bucket_cap_mb.is_some() && !ctx.engine.may_overlap(),
                "this strategy, on these devices, sums nothing beside the backward pass",
            ),
            (
                "gather_model",
                options.gather_model.is_some() && ctx.engine.model.part().is_none(),
                "the model is not sharded",
            ),
            ("val_check_interval", options.val_check_interval.is_some() && !validates, no_validation),
            ("check_val_every_n_epoch", options.check_val_every_n_epoch != 1 && !validates, no_validation),
            ("validate_at_end", options.validate_at_end && !validates, no_validation),
        ] {
            if is_idle {
                self.run.mesh().warn(format_args!("{option} has no effect, because {reason}"));
            }
        }
    }
}
