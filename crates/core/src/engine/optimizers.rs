//! Builds the optimizers, and prepares the gradient sync for them.

use std::collections::BTreeMap;

use burn::tensor::FloatDType;

use super::{AnyTask, Engine};
use crate::error::{Result, guard_hook};
use crate::optim::Phase;
use crate::precision::LossScale;
use crate::{Plan, Progress};

impl Engine {
    pub(crate) fn configure_optimizers(&mut self, task: &dyn AnyTask, plan: &Plan) -> Result<()> {
        let configure = || task.optimization(self.model.view(), plan);
        let optimization = guard_hook(|| "configure_optimizers".to_owned(), configure)?;
        let (layout, processor) = (self.model.layout(), &self.devices[0].processor);
        self.phases = Phase::all(optimization, layout, plan, processor.as_ref())?;
        if self.options.precision.compute_dtype() == FloatDType::F16 {
            self.phases.iter_mut().for_each(|phase| phase.loss_scale = Some(LossScale::INITIAL));
        }
        self.mesh.require_agreement(|| {
            BTreeMap::from([
                ("the optimizers".to_owned(), self.describe_optimizers()),
                ("what is frozen".to_owned(), format!("{:?}", layout.frozen_paths())),
            ])
        })
    }

    pub(crate) fn describe_optimizers(&self) -> String {
        self.phases.iter().map(Phase::describe).collect::<Vec<_>>().join("; ")
    }

    /// Call it before the first update, once hooks have frozen what they will.
    pub(crate) fn prepare_sync(&mut self, progress: &Progress) -> Result<()> {
        self.call_sync(progress, |sync, ctx| sync.prepare(ctx))
    }
}
