//! The collectives between two processes. Rank 0 runs criterion, and tells rank 1 what to join.

use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, Throughput};
use fulmen_collectives::{Group, Job, JobSpec};

const COLLECTIVES: [&str; 3] = ["all-reduce", "reduce-scatter", "all-gather"];

/// The index of a collective, the floats in its buffer, and how often to call it.
type Order = (usize, usize, u64);

/// Carries out rank 0's order. With none, the job is over.
fn carry_out(group: &mut Group, order: Option<Order>) -> Result<Option<Duration>> {
    let mut bytes = serde_json::to_vec(&order)?;
    group.broadcast(0, &mut bytes)?;
    let Some((collective, floats, calls)) = serde_json::from_slice::<Option<Order>>(&bytes)? else {
        return Ok(None);
    };
    let mut values = vec![0.0; floats];
    group.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        match collective {
            0 => group.all_reduce(&mut values)?,
            1 => group.reduce_scatter(&mut values).map(drop)?,
            _ => group.all_gather(&mut values)?,
        }
    }
    Ok(Some(start.elapsed()))
}

fn main() -> Result<()> {
    let mut job = Job::start(JobSpec::new(1, 2))?;
    if job.group().rank() == 0 {
        let mut criterion = Criterion::default().sample_size(10).configure_from_args();
        for (collective, name) in COLLECTIVES.into_iter().enumerate() {
            let mut group = criterion.benchmark_group(name);
            for kib in [4, 1 << 10, 64 << 10] {
                let mut time =
                    |calls| carry_out(job.group(), Some((collective, kib << 8, calls))).unwrap().unwrap();
                group.throughput(Throughput::Bytes((kib << 10) as u64));
                group.bench_function(format!("{kib} KiB"), |bencher| bencher.iter_custom(&mut time));
            }
        }
    }
    while carry_out(job.group(), None)?.is_some() {}
    Ok(job.close()?)
}
