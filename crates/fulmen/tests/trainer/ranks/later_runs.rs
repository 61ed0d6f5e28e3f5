//! A failed run leaves the job whole for the next, as a sweep needs.

use std::time::{Duration, Instant};

use fulmen::callbacks::LambdaCallback;
use fulmen::prelude::*;

use super::{each_in_a_job, two_ranks};
use crate::support::noisy::{self, Net, values};
use crate::support::process::{part, run_part_under, signal_self};
use crate::support::*;

#[test]
fn a_failure_on_any_rank_at_any_place_ends_only_its_own_run() -> Result<()> {
    let Some((strategies, dir)) = part() else {
        let gloo = cfg!(feature = "gloo").then_some(("gloo", "ddp"));
        for (transport, strategies) in
            [("auto", "ddp sharded fsdp ddp_spawn"), ("tcp", "ddp fsdp")].into_iter().chain(gloo)
        {
            let transport = format!("FULMEN_TRANSPORT={transport}");
            run_part_under(&["env", &transport], strategies, tempfile::tempdir()?.path()).assert_success();
        }
        return Ok(());
    };
    for strategy in strategies.split(' ') {
        let builder = || silent().strategy(strategy).devices(2).default_root_dir(&dir).max_epochs(2);
        let good = || builder().build()?.fit(noisy::task(), noisy::data()).map(|it| values(&it.model));
        let expected = good()?;
        let places = ["model", "setup", "step", "panic", "update", "validation", "end"];
        for (index, place) in places.into_iter().enumerate() {
            // Rank 0, rank 1, or both.
            let fails = move |at: &str, rank| at == place && index % 3 != 1 - rank;
            let check = move |at, rank| if fails(at, rank) { anyhow::bail!("bad luck") } else { Ok(()) };
            let train = move |net: &Net, batch, step: &mut Step| {
                assert!(!fails("panic", step.rank()), "bad luck");
                check("step", step.rank()).map(|()| net.loss(&batch, step.device()).into())
            };
            let model = move |device: &Device| {
                assert!(place != "model", "bad luck");
                Net::new(6, 0.0, device)
            };
            let task =
                Script::new(model, train).validated(move |_, _, step| check("validation", step.rank()));
            let hooks = LambdaCallback::new()
                .setup(move |ctx| check("setup", ctx.rank()))
                .on_before_optimizer_step(move |ctx, _| check("update", ctx.rank()))
                .on_fit_end(move |ctx| check("end", ctx.rank()));
            let mut trainer = builder().callback(hooks).build()?;
            assert_fails(trainer.fit(task, noisy::data()), &["bad luck"]);
            assert!(trainer.rank().is_some());
            assert!(good()? == expected, "{strategy} differs after a failure in {place}");
        }
    }
    Ok(())
}

#[test]
fn a_rank_that_is_dead_or_stuck_ends_the_later_runs_at_once() -> Result<()> {
    each_in_a_job(2, |case, _| {
        let task = script(move |_, _, step| {
            while step.rank() == 1 {
                if case == 0 { signal_self(libc::SIGKILL) } else { std::thread::park() }
            }
            anyhow::bail!("bad luck")
        });
        let start = Instant::now();
        assert_fails(two_ranks().build()?.fit(task, numbers(2)), &["bad luck"]);
        assert_refused(two_ranks().build()?.fit(steady(), numbers(2)), &["earlier run", "run it again"]);
        // Far below the collective timeout.
        assert!(start.elapsed() < Duration::from_secs(120));
        Ok(())
    })
}
