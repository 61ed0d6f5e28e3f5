//! Adds up where a run's time goes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use fulmen_core::{Activity, Callback, Context, Pass, Stage, State, StepReport, Timing};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::text::{print, table};

/// Splits a run's time by [`Activity`]. When the run ends, even in an error, it prints a table to stderr
/// and writes a Chrome trace, which Perfetto and `chrome://tracing` open.
///
/// The trace is `trace-fit.json` in the run folder, or `-validate`, `-test` or `-predict`. The table
/// covers a whole `fit`, across resumes; the trace covers the start of this process's part. Both are
/// rank 0's host time: on a device that queues work, the wait falls on whatever reads a result.
#[doc(alias = "SimpleProfiler")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Profiler {
    trace_dir: Option<PathBuf>,
    max_trace_events: usize,
    /// The latest run of each kind.
    profiles: BTreeMap<&'static str, Profile>,
    running: &'static str,
    trace: Vec<Timing>,
}

/// Keyed by each activity's name.
type Profile = BTreeMap<String, Total>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Total {
    time: Duration,
    longest: Duration,
    count: u64,
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl Profiler {
    /// Traces the first 100,000 timed events, which take 4 MB of memory.
    pub fn new() -> Self {
        Self {
            trace_dir: None,
            max_trace_events: 100_000,
            profiles: BTreeMap::new(),
            running: "",
            trace: Vec::new(),
        }
    }

    /// Writes traces to this folder in place of the run's.
    pub fn trace_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { trace_dir: Some(dir.into()), ..self }
    }

    /// Ends the trace after this many events; 0 writes no trace. The table counts all events.
    pub fn max_trace_events(self, events: usize) -> Self {
        Self { max_trace_events: events, ..self }
    }

    /// The time that the latest run of `stage` spent on `activity`.
    pub fn total(&self, stage: Stage, activity: Activity) -> Duration {
        let total = self.profiles.get(command(stage)).and_then(|profile| profile.get(&name(activity)));
        total.map_or(Duration::ZERO, |total| total.time)
    }

    /// The table of the latest run of `stage`, if there was one.
    pub fn table(&self, stage: Stage) -> Option<String> {
        self.profiles.get(command(stage)).map(tabulate)
    }

    fn collect(&mut self, ctx: &mut Context) -> &Profile {
        let profile = self.profiles.entry(self.running).or_default();
        for timing in ctx.take_timings() {
            let total = profile.entry(name(timing.activity)).or_default();
            total.time += timing.duration;
            total.longest = total.longest.max(timing.duration);
            total.count += 1;
            if self.trace.len() < self.max_trace_events {
                self.trace.push(timing);
            }
        }
        profile
    }
}

fn command(stage: Stage) -> &'static str {
    match stage {
        Stage::Validate => "validate",
        Stage::Test => "test",
        Stage::Predict => "predict",
        _ => "fit",
    }
}

fn name(activity: Activity) -> String {
    format!("{activity:?}").to_lowercase()
}

fn tabulate(profile: &Profile) -> String {
    let whole: Duration = profile.values().map(|total| total.time).sum();
    let mut totals: Vec<_> = profile.iter().collect();
    totals.sort_by_key(|(_, total)| std::cmp::Reverse(total.time));
    let row = |(name, Total { time, longest, count }): (&String, &Total)| {
        [
            name.clone(),
            format!("{time:.1?}"),
            format!("{:.1}%", 100.0 * time.div_duration_f64(whole)),
            count.to_string(),
            format!("{:.1?}", time.div_f64((*count).max(1) as f64)),
            format!("{longest:.1?}"),
        ]
    };
    let rows: Vec<_> = totals.into_iter().map(row).collect();
    table(["Activity", "Total", "Share", "Count", "Mean", "Longest"], &rows, 1)
}

fn write_trace(path: &Path, timings: &[Timing]) -> Result<()> {
    let Some(first) = timings.first() else { return Ok(()) };
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let mut file = WholeFile::create(path)?;
    for (index, Timing { activity, start, duration, .. }) in timings.iter().enumerate() {
        let (ts, dur) = (micros(*start - first.start), micros(*duration));
        let event = json!({ "name": name(*activity), "ph": "X", "ts": ts, "dur": dur, "pid": 0, "tid": 0 });
        let lead = if index == 0 { r#"{"traceEvents":["# } else { "," };
        file.write(format!("{lead}\n{event}").as_bytes())?;
    }
    file.write(b"\n]}\n")?;
    Ok(file.commit()?)
}

impl Callback for Profiler {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        self.running = command(ctx.stage());
        self.profiles.remove(self.running);
        self.collect(ctx);
        Ok(())
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        self.profiles.insert(self.running, state.read(1)?);
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        self.collect(ctx);
        Ok(())
    }

    fn on_evaluation_batch_end(&mut self, ctx: &mut Context, _: &Pass) -> Result<()> {
        self.collect(ctx);
        Ok(())
    }

    fn on_save_checkpoint(&mut self, ctx: &mut Context) -> Result<Option<State>> {
        State::new(1, self.collect(ctx)).map(Some)
    }

    fn teardown(&mut self, ctx: &mut Context) -> Result<()> {
        let table = tabulate(self.collect(ctx));
        let trace = std::mem::take(&mut self.trace);
        if !ctx.is_global_zero() || self.profiles[self.running].is_empty() {
            return Ok(());
        }
        print(&table);
        let Some(dir) = self.trace_dir.as_deref().or(ctx.run_dir()) else { return Ok(()) };
        // A failure to write the trace only warns, so that the run still returns its model.
        if let Err(error) = write_trace(&dir.join(format!("trace-{}.json", self.running)), &trace) {
            tracing::warn!("the profiler's trace is lost: {error}");
        }
        Ok(())
    }
}
