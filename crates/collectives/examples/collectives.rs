//! Times the collectives under any launcher, or none, and prints the medians as JSON.
//!
//! ```text
//! collectives [--nodes N] [--processes-per-node N] [--timeout SECONDS] [--repeat N]
//! ```
//!
//! The counts default to the launcher's, or else to two ranks on one node. `benches/peers/gloo_peer.py` measures
//! PyTorch's Gloo in the same way.

use std::{
    env,
    error::Error,
    process::ExitCode,
    time::{Duration, Instant},
};

use fulmen_collectives::{Cluster, Group, Job, JobSpec};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Bytes in the buffer, and calls to time.
const ALL_REDUCES: [(usize, usize); 3] = [(4 << 10, 1000), (1 << 20, 100), (64 << 20, 10)];

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let (spec, repeat) = options()?;
    let mut job = Job::start(spec)?;
    for _ in 0..repeat {
        let rows = measure(job.group())?;
        if job.group().rank() == 0 {
            println!("{rows}");
        }
    }
    Ok(job.close()?)
}

fn options() -> Result<(JobSpec, usize)> {
    let cluster = Cluster::detect()?;
    let launched = |count: fn(&Cluster) -> Option<usize>| cluster.as_ref().and_then(count);
    let mut spec =
        JobSpec::new(launched(Cluster::nodes).unwrap_or(1), launched(Cluster::local_size).unwrap_or(2));
    let mut repeat = 1;
    let mut arguments = env::args().skip(1);
    while let Some(option) = arguments.next() {
        let text = arguments.next().unwrap_or_default();
        let value = text.parse().map_err(|_| format!("{option} takes a whole number, not {text:?}"));
        match option.as_str() {
            "--nodes" => spec.nodes = value?,
            "--processes-per-node" => spec.processes_per_node = value?,
            "--timeout" => spec.timeout = Duration::from_secs(value? as u64),
            "--repeat" => repeat = value?,
            _ => Err(format!(
                "unknown option {option}: use --nodes, --processes-per-node, --timeout or --repeat"
            ))?,
        }
    }
    Ok((spec, repeat))
}

fn measure(group: &mut Group) -> Result<Value> {
    let ranks = group.world_size();
    let row =
        |collective, bytes, ms| json!({"collective": collective, "bytes": bytes, "ranks": ranks, "ms": ms});
    let mut rows = Vec::new();
    for (bytes, calls) in ALL_REDUCES {
        let mut values = vec![1.0; bytes / size_of::<f32>()];
        group.all_reduce(&mut values)?;
        assert!(values.iter().all(|&sum| sum == ranks as f32), "the sum of ones is the number of ranks");
        values.fill(0.0);
        rows.push(row("all_reduce", bytes, median_ms(calls, || Ok(group.all_reduce(&mut values)?))?));
    }
    rows.push(row("all_gather_bytes", 100, median_ms(1000, || Ok(group.all_gather_bytes(&[0; 100])?))?));
    Ok(rows.into())
}

fn median_ms<T>(calls: usize, mut call: impl FnMut() -> Result<T>) -> Result<f64> {
    let mut times = Vec::with_capacity(calls);
    for _ in 0..calls {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[calls / 2].as_secs_f64() * 1e3)
}
