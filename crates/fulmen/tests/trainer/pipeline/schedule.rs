//! What runs when, and where.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use burn::module::Param;
use burn::tensor::StreamId;
use fulmen::options::{Balance, Recompute};
use fulmen::prelude::*;

use super::{Tiny, add_a, add_b, first_item, staged_pair, two_devices};
use crate::support::*;

fn item(x: &Tensor<1>) -> i32 {
    x.clone().into_scalar::<f32>().round() as i32
}

#[test]
fn the_stages_run_at_the_same_time() -> Result<()> {
    // In the second step, once the trainer has seen that nothing draws, `a` on a chunk and `b` on the one
    // before each wait for the other.
    let arrivals = Arc::new((Mutex::new(0), Condvar::new()));
    let meet_at = |wanted: i32| {
        let arrivals = arrivals.clone();
        move |x: &Tensor<1>| {
            let (count, changed) = &*arrivals;
            if item(x) == wanted {
                *count.lock().unwrap() += 1;
                changed.notify_all();
                let wait =
                    changed.wait_timeout_while(count.lock().unwrap(), Duration::from_secs(60), |count| {
                        *count < 2
                    });
                assert!(!wait.unwrap().1.timed_out(), "the other stage never came");
            }
        }
    };
    let (in_a, in_b) = (meet_at(6), meet_at(5));
    let task = staged_pair(
        move |pair, x| add_a(pair, x).inspect(&in_a),
        move |pair, x| add_b(pair, x).inspect(&in_b),
    );
    two_devices().batch_size(4).build()?.fit(task.optimized(|| Optimization::sgd(0.0)), numbers(8))?;
    assert_eq!(*arrivals.0.lock().unwrap(), 2);
    Ok(())
}

#[test]
fn a_stage_alternates_and_records_only_the_passes_that_its_mode_says() -> Result<()> {
    // A recomputed pass shows when the backward pass runs. Recorded passes are in brackets.
    for (mode, expected) in [
        (Recompute::Never, "[0] [1] [2] [3]"),
        (Recompute::Always, "0 1 [0] 2 [1] 3 [2] [3]"),
        (Recompute::ExceptLast, "0 1 [0] 2 [1] [3] [2]"),
    ] {
        let passes = Arc::new(Mutex::new(Vec::new()));
        let noted = passes.clone();
        let note = move |y: &Tensor<1>| {
            noted.lock().unwrap().push(if y.is_tracked() {
                format!("[{}]", item(y))
            } else {
                item(y).to_string()
            });
        };
        let task = staged_pair(move |pair, x| add_a(pair, x).inspect(&note), add_b);
        two_devices().batch_size(4).pipeline_recompute(mode).build()?.fit(task, numbers(4))?;
        assert_eq!(passes.lock().unwrap().join(" "), expected);
    }
    Ok(())
}

/// The stages on the first device in the last of three steps, where the first stage is the slow one and
/// the last the large one.
fn stages_on_the_first_device(balance: Balance) -> Result<usize> {
    type Model = Vec<Param<Tensor<1>>>;
    let threads = Arc::new(Mutex::new(Vec::new()));
    let noted = threads.clone();
    let stages = move || {
        let stages = (0..4).fold(Stages::with_input(|batch, _| first_item(batch)), |stages, index: usize| {
            let noted = noted.clone();
            stages.stage(index.to_string(), move |model: &Model, x| {
                noted.lock().unwrap().push(thread::current().id());
                thread::sleep(Duration::from_millis([600, 20, 20, 20][index]));
                Ok(x + model[index].val().mean())
            })
        });
        stages.build()
    };
    let model =
        |device: &Device| [1, 1, 1, 9].map(|size| Param::from_tensor(Tensor::zeros([size], device))).into();
    let task = Script::new(model, |_, _, step| Ok(step.run_stages::<Tensor<1>>()?.into()));
    two_devices().pipeline_balance(balance).build()?.fit(task.staged(stages), numbers(3))?;
    let last_step = threads.lock().unwrap().split_off(8);
    assert_eq!(last_step.iter().collect::<HashSet<_>>().len(), 2);
    Ok(last_step.iter().filter(|thread| **thread == last_step[0]).count())
}

#[test]
fn stages_are_placed_by_size_by_time_or_as_given() -> Result<()> {
    assert_eq!(stages_on_the_first_device(Balance::Size)?, 3);
    assert_eq!(stages_on_the_first_device(Balance::Time)?, 1);
    assert_eq!(stages_on_the_first_device([2, 2].into())?, 2);
    Ok(())
}

#[test]
fn a_device_keeps_one_stream_and_so_one_memory_pool_from_step_to_step() -> Result<()> {
    let streams = Arc::new(Mutex::new(HashSet::new()));
    let noted = streams.clone();
    let note = move |_: &Tensor<1>| {
        noted.lock().unwrap().insert(StreamId::current());
    };
    let task = staged_pair(move |pair, x| add_a(pair, x).inspect(&note), add_b);
    // Like a GPU, it works on whichever thread calls it.
    two_devices().custom_accelerator(Tiny).build()?.fit(task, numbers(5))?;
    assert_eq!(*streams.lock().unwrap(), [StreamId::current()].into());
    Ok(())
}

#[test]
fn an_error_or_a_panic_in_any_stage_and_chunk_ends_the_run_with_the_stages_name() -> Result<()> {
    for (name, chunk, panics) in
        [("a", 0, false), ("a", 5, true), ("b", 0, true), ("b", 3, false), ("b", 7, false)]
    {
        let stage = move |own: &'static str, add: fn(&Pair, Tensor<1>) -> Result<Tensor<1>>| {
            move |pair: &Pair, x: Tensor<1>| match own == name && item(&x) == chunk {
                true if panics => panic!("bad luck"),
                true => anyhow::bail!("bad luck"),
                false => add(pair, x),
            }
        };
        let outcome = two_devices()
            .batch_size(8)
            .build()?
            .fit(staged_pair(stage("a", add_a), stage("b", add_b)), numbers(8));
        assert_fails(
            outcome,
            &[&format!("the stage `{name}`"), &format!("from position {chunk}"), "bad luck"],
        );
    }
    Ok(())
}
