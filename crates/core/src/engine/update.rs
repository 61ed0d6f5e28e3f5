//! From gradients to new weights: clipping, the optimizer's step, and whatever the sync does after it.

use burn::tensor::Tensor;

use super::{Engine, RankState};
use crate::error::Result;
use crate::options::ClipAlgorithm;
use crate::seed::{self, Purpose};
use crate::update_kernels::Clip;
use crate::{Activity, Progress, Tensors};

impl Engine {
    /// Updates the running phase's parameters. A collective.
    pub(crate) fn update(&mut self, gradients: Tensors, progress: &Progress) -> Result<()> {
        let clip = self.clip(&gradients)?;
        let updated: Vec<_> = gradients.indices().collect();
        let (options, first) = (&self.options, &self.devices[0]);
        // Every rank has the same seed, or the replicas would drift apart.
        let rounding_seed = (options.stochastic_rounding && !first.rounds_stochastically)
            .then(|| seed::derive(options.seed, Purpose::Rounding, &[progress.global_step, self.pass(true)]));
        self.change_weights(|Self { phases, phase, model, devices, .. }| {
            devices[0].run_update(|| phases[*phase].update(model, gradients, clip, progress, rounding_seed));
        })?;
        self.timeline.lap(Activity::Optimizer);
        self.call_sync(progress, |sync, ctx| sync.after_update(&updated, ctx))?;
        if self.sync.rank_state() != RankState::Replicated {
            self.timeline.lap(Activity::Reduction);
        }
        Ok(())
    }

    /// Clipping by norm takes that of all gradients together. burn's own clipping takes each tensor's norm.
    fn clip(&self, gradients: &Tensors) -> Result<Option<Clip<Tensor<1>>>> {
        let Some(limit) = self.options.gradient_clip_val else { return Ok(None) };
        Ok(match self.options.gradient_clip_algorithm {
            ClipAlgorithm::Value => Some(Clip::Clamp(limit)),
            // With PyTorch's guard against a norm of 0.
            ClipAlgorithm::Norm => self
                .norm(gradients)?
                .map(|norm| Clip::Multiply(norm.add_scalar(1e-6).recip().mul_scalar(limit).clamp_max(1.0))),
        })
    }
}
