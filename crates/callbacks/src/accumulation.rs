//! Accumulation that changes between epochs.

use anyhow::Result;
use fulmen_core::internal::refuse;
use fulmen_core::{Callback, Planner};

/// Changes the number of batches behind each update at given epochs. The plan counts the steps exactly.
///
/// ```
/// # use fulmen_callbacks::GradientAccumulationScheduler;
/// // 8 batches an update in epochs 0 to 3, then 4, and 1 from epoch 8 on.
/// let scheduler = GradientAccumulationScheduler::new([(0, 8), (4, 4), (8, 1)]);
/// ```
#[derive(Clone, Debug)]
pub struct GradientAccumulationScheduler {
    schedule: Vec<(u64, usize)>,
}

impl GradientAccumulationScheduler {
    /// Takes `(epoch, factor)` pairs. Epochs count from 0, and the factor is 1 before the earliest.
    pub fn new(schedule: impl IntoIterator<Item = (u64, usize)>) -> Self {
        let mut schedule: Vec<_> = schedule.into_iter().collect();
        schedule.sort_unstable();
        Self { schedule }
    }
}

impl Callback for GradientAccumulationScheduler {
    fn on_plan(&mut self, planner: &mut Planner) -> Result<()> {
        if self.schedule.is_empty() {
            refuse!("GradientAccumulationScheduler: the schedule is empty; give `(epoch, factor)` pairs");
        }
        if let Some(pair) = self.schedule.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            refuse!("GradientAccumulationScheduler: epoch {} is given twice; keep one factor", pair[0].0);
        }
        Ok(self.schedule.iter().try_for_each(|&(epoch, factor)| planner.accumulate_from(epoch, factor))?)
    }
}
