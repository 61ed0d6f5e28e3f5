//! Runs the updates that a task asks for on one global batch.

use std::any::Any;

use super::Training;
use super::gradients::{Logged, StepCounts};
use crate::data::{Loader, LocalBatch, SKIPPED_ITEMS};
use crate::error::{Error, Result, guard_hook, guard_own, refuse};
use crate::predictions::Rows;
use crate::run::evaluation::Evaluator;
use crate::seed::{self, HostRng, Purpose};
use crate::suggest::suggest;
use crate::task::Driver;
use crate::{Context, StepReport};

struct Updater<'a, 't> {
    training: &'a mut Training<'t>,
    batch: &'a mut LocalBatch,
    report: &'a mut StepReport,
    /// All ranks' counts of the batch, once every phase has run on it.
    counts: Option<StepCounts>,
    counters: Vec<(String, u64)>,
    /// How often each phase has run.
    updates: Vec<u64>,
    predictions: u64,
    /// By the latest update.
    logged: Logged,
    rng: Option<HostRng>,
    /// After an error the ranks may be in different collectives, so a task cannot go on.
    failure: Option<String>,
}

impl Training<'_> {
    /// Calls the task's `optimize`, and returns the counts of all ranks.
    pub(super) fn run_updates(
        &mut self,
        batch: &mut LocalBatch,
        report: &mut StepReport,
    ) -> Result<StepCounts> {
        let optimize = self.run.hooks.task.optimize();
        let mut updater = Updater {
            updates: vec![0; self.run.ctx.engine.phases.len()],
            training: self,
            batch,
            report,
            counts: None,
            counters: Vec::new(),
            predictions: 0,
            logged: Logged::default(),
            rng: None,
            failure: None,
        };
        guard_hook(|| "optimize".to_owned(), || optimize(&mut updater))?;
        updater.finish()
    }
}

impl Updater<'_, '_> {
    fn finish(mut self) -> Result<StepCounts> {
        let counts = match self.counts.take() {
            Some(counts) => counts,
            None => self.together(format_args!("ends the step"), |it| {
                it.training.with_batch(it.batch, |training, batch| {
                    training.run.mesh().merge(training.own_counts(batch), StepCounts::merge)
                })
            })?,
        };
        let ctx = &mut self.training.run.ctx;
        ctx.is_log_step |= counts.is_log_step;
        ctx.engine.repeat = 0;
        Ok(StepCounts { counters: self.counters, ..counts })
    }

    /// Does `work`, if all ranks have come to do the same `action`.
    fn together<T>(
        &mut self,
        action: std::fmt::Arguments,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(failure) = &self.failure {
            refuse!("`optimize` went on after an error; return it: {failure}");
        }
        if self.training.run.ctx.engine.has_independent_ranks() {
            refuse!(
                "`optimize` needs the same weights on all ranks, which this strategy's gradient sync does not keep"
            );
        }
        let outcome = guard_own(|| {
            let all = self.training.run.mesh().gather(action.to_string())?;
            if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
                refuse!(
                    "in `optimize`, rank 0 {} while rank {rank} {}; decide only by what all ranks share",
                    all[0],
                    all[rank]
                );
            }
            work(self)
        });
        outcome.inspect_err(|error: &Error| self.failure = Some(error.to_string()))
    }

    /// Updates `phase` on the global batch, or on an `other` one of the feed's.
    fn update(&mut self, phase: usize, other: Option<&mut LocalBatch>) -> Result<(bool, StepCounts)> {
        let is_first = self.updates.iter().all(|&updates| updates == 0);
        let engine = &mut self.training.run.ctx.engine;
        (engine.phase, engine.repeat) = (phase, self.updates[phase]);
        self.updates[phase] += 1;
        self.training.unused_phases.remove(&phase);
        let (is_updated, mut result) =
            self.training.update(other.unwrap_or(self.batch), self.report, is_first)?;
        self.counters.append(&mut result.counts.counters);
        self.logged = result.logged;
        Ok((is_updated, result.counts))
    }

    fn update_on(&mut self, phase: usize, items: Loader) -> Result<bool> {
        let Training { run, feed, .. } = &mut *self.training;
        let Context { options, progress, engine, .. } = &run.ctx;
        let pass = [progress.global_step, phase as u64, self.updates[phase]];
        let seed = seed::derive(options.seed, Purpose::Updates, &pass);
        let mut own = feed.of_one_batch(items, options.accumulate_grad_batches, seed, engine.share())?;
        let mut batch = own.next()?;
        let outer = std::mem::replace(feed, own);
        let outcome = guard_own(|| self.update(phase, Some(&mut batch)));
        self.training.feed = outer;
        let (is_updated, StepCounts { skipped, .. }) = outcome?;
        self.counters.extend((skipped > 0).then(|| (SKIPPED_ITEMS.to_owned(), skipped)));
        Ok(is_updated)
    }

    fn phase_named(&self, name: &str) -> Result<usize> {
        let phases = &self.training.run.ctx.engine.phases;
        match phases.iter().position(|phase| phase.name == name) {
            Some(phase) => Ok(phase),
            None if phases[0].name.is_empty() => {
                refuse!(
                    "there is no phase `{name}`; step the only optimizer as \"\", or name it in `Optimization::phases`"
                )
            }
            None => {
                refuse!(
                    "there is no phase `{name}`; {}",
                    suggest(name, phases.iter().map(|it| it.name.as_str()))
                )
            }
        }
    }
}

impl Driver for Updater<'_, '_> {
    fn task(&mut self) -> &mut dyn Any {
        self.training.run.hooks.task.as_mut()
    }

    fn context(&mut self) -> &mut Context {
        &mut self.training.run.ctx
    }

    fn rng(&mut self) -> &mut HostRng {
        let Context { options, progress, .. } = &self.training.run.ctx;
        self.rng.get_or_insert_with(|| {
            seed::host_rng(seed::derive(options.seed, Purpose::Updates, &[progress.global_step]))
        })
    }

    /// No rank can differ here, so this needs none of the collectives that check that.
    fn step_each_phase(&mut self) -> Result<()> {
        for phase in 0..self.updates.len() {
            self.counts = Some(guard_own(|| self.update(phase, None))?.1);
        }
        Ok(())
    }

    fn step(&mut self, name: &str, items: Option<Loader>) -> Result<bool> {
        let on = items.as_ref().map_or("the global batch".to_owned(), Loader::describe);
        self.together(format_args!("steps `{name}` on {on}"), |it| match (it.phase_named(name)?, items) {
            (phase, Some(items)) => it.update_on(phase, items),
            (phase, None) => it.update(phase, None).map(|(is_updated, _)| is_updated),
        })
    }

    fn predict(&mut self) -> Result<Rows> {
        self.together(format_args!("predicts"), |it| {
            // From 1, since a validation after the previous step has drawn with 0.
            it.predictions += 1;
            let Training { run, feed, step_values, .. } = &mut *it.training;
            run.ctx.engine.repeat = it.predictions;
            let (rows, counts) = Evaluator::of(run).predict_training_batch(feed, it.batch, step_values)?;
            it.counters.extend(counts);
            Ok(rows)
        })
    }

    fn logged(&mut self, name: &str) -> Result<Option<f64>> {
        self.together(format_args!("reads `{name}`"), |it| it.logged.mean(name, it.training.run.mesh()))
    }
}
