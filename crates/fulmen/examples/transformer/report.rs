//! Prints a fit's speed and memory. They are not logged, so that a rerun's logs are the same.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use fulmen::StepReport;
use fulmen::prelude::*;

/// A CPU device reports its whole process, and a GPU its allocator.
const PEAKS: [&str; 2] = ["peak_resident_bytes", "sampled_peak_reserved_bytes"];

#[derive(Default)]
pub(crate) struct Report {
    step_began: Option<Instant>,
    /// The words and the time of every step but the first, which warms up.
    steady: Option<(u64, Duration)>,
}

impl Callback for Report {
    fn on_train_batch_start(&mut self, _: &mut Context) -> Result<()> {
        self.step_began = Some(Instant::now());
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        let [after, before] = [ctx.progress(), report.before()].map(|at| at.counter("words").unwrap_or(0));
        let took = self.step_began.map(|began| began.elapsed()).unwrap_or_default();
        self.steady = Some(
            self.steady.map_or_else(Default::default, |(words, time)| (words + after - before, time + took)),
        );
        Ok(())
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        let peak =
            |stats: Vec<(String, f64)>| stats.into_iter().find(|(name, _)| PEAKS.contains(&name.as_str()));
        let peaks = ctx.all_gather(ctx.device_stats().into_iter().map(peak).collect::<Vec<_>>())?.concat();
        let mut text = String::new();
        if let Some((words, time)) = self.steady.filter(|(_, time)| !time.is_zero()) {
            text += &format!("words_per_second {:.0}\n", words as f64 / time.as_secs_f64());
        }
        for (device, (_, bytes)) in
            peaks.into_iter().enumerate().filter_map(|(device, peak)| Some((device, peak?)))
        {
            text += &format!("peak_memory_mib/device_{device} {:.0}\n", bytes / f64::from(1 << 20));
        }
        if ctx.is_global_zero() {
            // A reader that has left, as `head` does, is no reason to fail the run.
            let _ = io::stdout().write_all(text.as_bytes());
        }
        Ok(())
    }
}
