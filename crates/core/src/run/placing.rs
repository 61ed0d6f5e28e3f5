//! Keeps a pipeline's parameters on their stages' devices.

use std::time::Duration;

use burn::tensor::Device;

use super::Lane;
use crate::Context;
use crate::model::AnyModule;
use crate::options::Balance;
use crate::pipeline::Placement;

/// The first step compiles kernels and warms caches, so the second is the one to time.
const TIMED_STEP: u64 = 2;

/// The device that the parameter at `path` lives on.
pub(crate) fn home<'a>(lanes: &'a [Lane], placement: Option<&Placement>, path: &str) -> &'a Lane {
    &lanes[placement.map_or(0, |placement| placement.device_of(path))]
}

/// `module` with each parameter at home.
pub(crate) fn spread(
    module: Box<dyn AnyModule>,
    lanes: &[Lane],
    placement: &Placement,
) -> Box<dyn AnyModule> {
    module.place(&|path| home(lanes, Some(placement), path).training_device.clone())
}

impl Context {
    pub(crate) fn home(&self, path: &str) -> &Device {
        &home(&self.lanes, self.placement.as_ref(), path).device
    }

    /// Does its part of a balance by time, before the `nth` step since the run began or resumed.
    pub(super) fn rebalance(&mut self, nth: u64) {
        let Some(placement) = &mut self.placement else { return };
        if nth == TIMED_STEP && self.options.pipeline_balance == Some(Balance::Time) {
            self.stage_times = self.chain.as_ref().map(|chain| vec![Duration::ZERO; chain.len()]);
            return;
        }
        let Some(times) = self.stage_times.take() else { return };
        // A rank that had no items has measured nothing.
        if times.iter().all(Duration::is_zero) {
            return;
        }
        placement.balance_by(&times);
        if self.mesh.is_first() {
            tracing::info!("by the stages' times, pipeline_balance is {:?}", placement.balance());
        }
        let lane_of = |path: &str| home(&self.lanes, Some(placement), path);
        self.model.place(&|path| lane_of(path).training_device.clone());
        for phase in &mut self.phases {
            phase.move_states(self.model.layout(), |path| &lane_of(path).device);
        }
    }
}
