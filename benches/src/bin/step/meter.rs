//! Takes the figures, and prints them.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use fulmen::StepReport;
use fulmen::prelude::*;
use serde_json::{Value, json};

use crate::Arguments;
use crate::devices::{Profile, start_profile};

const MIB: f64 = (1 << 20) as f64;
/// A profile lists the kernels that take longest.
const LISTED_KERNELS: usize = 25;

pub(crate) struct Meter {
    arguments: Arguments,
    /// The clock, and the host's CPU time, when the warm-up ended.
    start: Option<(Instant, Duration)>,
    profile: Option<Profile>,
    report: BTreeMap<&'static str, Value>,
}

impl Meter {
    pub(crate) fn new(arguments: Arguments) -> Self {
        Self { arguments, start: None, profile: None, report: BTreeMap::new() }
    }

    fn print(&self, ctx: &Context) {
        if ctx.is_global_zero() {
            println!("{}", json!(self.report));
        }
    }

    fn note_memory(&mut self, ctx: &Context, name: &'static str, stats: &[&str]) {
        let figures = BTreeMap::from_iter(ctx.device_stats().remove(0));
        self.report.extend(
            stats
                .iter()
                .find_map(|stat| figures.get(*stat))
                .map(|bytes| (name, json!((bytes / MIB).round()))),
        );
    }

    fn note_speed(&mut self, ctx: &Context, report: &StepReport) -> Result<()> {
        let (steps, (start, cpu)) = (self.arguments.steps, self.start.expect("the warm-up has ended"));
        let [seconds, cpu] =
            [start.elapsed(), host_cpu_time()? - cpu].map(|time| time.as_secs_f64() / steps as f64);
        let workload = self.arguments.workload();
        let items = ctx.progress().items() - report.before().items();
        let tokens_per_second = items as f64 * workload.tokens() as f64 / seconds;
        let flops = workload.flops_per_token(ctx.parameters().iter().map(fulmen::Parameter::elements).sum());
        self.report.extend([
            ("ms_per_step", json!(seconds * 1e3)),
            ("host_cpu_ms_per_step", json!(cpu * 1e3)),
            ("tokens_per_second", json!(tokens_per_second.round())),
            ("tflops", json!(flops.map(|flops| flops * tokens_per_second / 1e12))),
            ("last_loss", json!(report.read_loss())),
        ]);
        self.note_memory(ctx, "peak_mib", &["peak_used_bytes", "reserved_bytes"]);
        Ok(())
    }

    fn note_kernels(&mut self, profile: Profile) -> Result<()> {
        let (mut kernels, steps) = (profile()?, self.arguments.profile as f64);
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        let launches = kernels.iter().map(|kernel| kernel.launches).sum::<usize>() as f64 / steps;
        let listed = kernels.iter().take(LISTED_KERNELS).map(|kernel| {
            json!({ "name": kernel.name, "launches": kernel.launches as f64 / steps, "ms": kernel.time.as_secs_f64() * 1e3 / steps })
        });
        self.report.extend([("launches_per_step", json!(launches)), ("kernels", listed.collect())]);
        Ok(())
    }
}

impl Callback for Meter {
    fn on_before_backward(&mut self, ctx: &mut Context, _: &[Tensor<1>]) -> Result<()> {
        // On the lazy device nothing has run yet.
        if ctx.progress().global_step() + 1 == self.arguments.warmup && ctx.options().accelerator != "xla" {
            self.note_memory(ctx, "mib_before_backward", &["used_bytes"]);
        }
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        let (Arguments { warmup, steps, profile, .. }, step) = (self.arguments, ctx.progress().global_step());
        if ![warmup, warmup + steps, warmup + steps + profile].contains(&step) {
            return Ok(());
        }
        ctx.device().sync()?;
        if step == warmup {
            self.start = Some((Instant::now(), host_cpu_time()?));
        } else if step == warmup + steps {
            self.note_speed(ctx, report)?;
            self.print(ctx);
        }
        let profiled = match self.profile.take() {
            Some(profile) => self.note_kernels(profile),
            None if step == warmup + steps && profile > 0 => {
                start_profile(ctx).map(|it| self.profile = Some(it))
            }
            None => Ok(()),
        };
        // The times are worth having without it.
        self.report.extend(profiled.err().map(|cause| ("profile_skipped", json!(format!("{cause:#}")))));
        Ok(())
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        if self.arguments.profile > 0 {
            self.print(ctx);
        }
        Ok(())
    }
}

/// The time that this process's threads have run, but for XLA's own.
fn host_cpu_time() -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in fs::read_dir("/proc/self/task")? {
        let folder = thread?.path();
        // A thread may end meanwhile.
        let read = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        if !read("comm").starts_with("tf_") {
            nanoseconds +=
                read("schedstat").split(' ').next().and_then(|time| time.parse().ok()).unwrap_or(0);
        }
    }
    Ok(Duration::from_nanos(nanoseconds))
}
