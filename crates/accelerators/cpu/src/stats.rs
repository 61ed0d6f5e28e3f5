//! The process's load and memory, from Linux's `/proc`. Other systems report nothing.

use std::fs;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

pub(crate) struct Meter {
    /// When the meter was last read, and the process's CPU seconds then.
    previous: Mutex<(Instant, Option<f64>)>,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self { previous: Mutex::new((Instant::now(), cpu_seconds())) }
    }

    /// `cores_busy` is the process's mean since the previous reading; `load_average` is the machine's.
    pub(crate) fn read(&self) -> Vec<(String, f64)> {
        let (now, used) = (Instant::now(), cpu_seconds());
        let (then, used_then) = std::mem::replace(
            &mut *self.previous.lock().unwrap_or_else(PoisonError::into_inner),
            (now, used),
        );
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let bytes = |field: &str| Some(first_number(status.split_once(field)?.1)? * 1024.0);
        let figures = [
            (
                "cores_busy",
                used.zip(used_then).map(|(used, before)| (used - before) / (now - then).as_secs_f64()),
            ),
            ("load_average", fs::read_to_string("/proc/loadavg").ok().and_then(|text| first_number(&text))),
            ("resident_bytes", bytes("VmRSS:")),
            ("peak_resident_bytes", bytes("VmHWM:")),
        ];
        figures.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }
}

fn first_number(text: &str) -> Option<f64> {
    text.split_whitespace().next()?.parse().ok()
}

fn cpu_seconds() -> Option<f64> {
    // The kernel reports these two fields in hundredths of a second, whatever its own tick.
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(user_and_system.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()? / 100.0)
}
