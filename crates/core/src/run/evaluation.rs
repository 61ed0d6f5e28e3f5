//! The evaluation pass, which the sanity check, validation, `validate`, `test` and `predict` share.

use super::hooks::{Hooks, hook};
use super::signals::Signals;
use super::{Components, Config, Run};
use crate::checkpoint::Checkpoint;
use crate::data::{AnyData, Batching, Feed, LocalBatch, SKIPPED_ITEMS};
use crate::engine::{self, Inputs, Origin};
use crate::error::{Result, guard_hook, guard_own, refuse};
use crate::metrics::{Aggregator, Metrics};
use crate::model::Model;
use crate::predictions::{Row, Rows};
use crate::task::TaskWithHooks;
use crate::{Activity, Context, Pass, Predictions, Stage};

/// A pass with no more batches left than this is finished in spite of a signal.
const GRACE_BATCHES: u64 = 2;

/// Predicted rows, each with the position of its item.
type Placed = Vec<(u64, Box<dyn Row>)>;
type Counts = Vec<(String, u64)>;

/// The outcome of a whole pass, besides its metrics.
pub(super) struct Evaluated {
    rows: Rows,
    pub(super) model: Model,
    /// The revision of the trained model that was evaluated, unless a hook gave other weights.
    pub(super) revision: Option<u64>,
}

/// Runs `validate`, `test` or `predict`.
pub(crate) fn evaluate_alone(
    components: &mut Components,
    task: Box<dyn TaskWithHooks>,
    stage: Stage,
    origin: Origin,
    data: &dyn AnyData,
) -> Result<(Metrics, Rows)> {
    let check_data = |config: &Config| {
        if config.check_loaders(data, stage)? == 0 {
            refuse!("there is no {stage} data; give a loader for it");
        }
        Ok(None)
    };
    if data.is_built(stage) {
        check_data(&components.config)?;
    }
    let mesh = components.config.connect()?;
    let (mut run, checkpoint) = Run::start(components, &mesh, task, stage, data, origin, check_data)?;
    guard_own(|| evaluate_and_record(&mut run, data, checkpoint)).inspect_err(|error| {
        if !run.has_ended {
            run.announce_failure(error);
            run.end_in_failure();
        }
    })
}

fn evaluate_and_record(
    run: &mut Run,
    data: &dyn AnyData,
    checkpoint: Option<Checkpoint>,
) -> Result<(Metrics, Rows)> {
    let stage = run.ctx.stage;
    let mut feeds = run.evaluation_feeds(data, stage)?;
    hook!(run, setup)?;
    if let Some(mut checkpoint) = checkpoint
        && let Some(state) = checkpoint.record.run.take()
    {
        run.hooks.load(&mut run.ctx, state.callbacks, &checkpoint.take_tensor_source()?)?;
    }
    let evaluated = Evaluator::of(run).run(stage, &mut feeds, None, None)?.expect("no signal is heeded");
    run.recorder.record_evaluation(&mut run.ctx)?;
    hook!(run, teardown)?;
    run.succeed()?;
    Ok((std::mem::take(&mut run.ctx.metrics), evaluated.rows))
}

/// The parts of a run that an evaluation pass needs.
pub(super) struct Evaluator<'a, 't> {
    hooks: &'a mut Hooks<'t>,
    ctx: &'a mut Context,
}

impl<'a, 't> Evaluator<'a, 't> {
    pub(super) fn of(Run { hooks, ctx, .. }: &'a mut Run<'t>) -> Self {
        Self { hooks, ctx }
    }

    /// Runs one pass, over at most `at_most` batches of each feed, and puts its results in the metrics.
    /// It gives `None` if one of `signals` has cut it short.
    pub(super) fn run(
        &mut self,
        stage: Stage,
        feeds: &mut [Feed],
        at_most: Option<u64>,
        signals: Option<&Signals>,
    ) -> Result<Option<Evaluated>> {
        let revision_before = self.ctx.engine.model.revision();
        let outer_stage = std::mem::replace(&mut self.ctx.stage, stage);
        let limited = |batching: Batching| at_most.map_or(batching, |batches| batching.first(batches));
        let batches = feeds.iter().map(|feed| limited(feed.batching()).batches()).sum();
        let mut pass = Pass { stage, loader: String::new(), batches_done: 0, batches };
        hook!(self, on_evaluation_start, &pass)?;

        let model = self.ctx.model_to_evaluate();
        let revision = self.ctx.evaluation_weights.is_none().then(|| self.ctx.engine.model.revision());
        let mut models = self.ctx.engine.evaluation_models(&model);
        // A worker that the job can do without leaves after the pass.
        let mesh = &self.ctx.engine.mesh;
        let signals = signals.filter(|_| mesh.is_first() || !mesh.is_elastic());
        let (mut kept_rows, has_many) = (Rows::new(), feeds.len() > 1);
        for feed in feeds {
            pass.loader.clone_from(&feed.loader.name);
            let mut values = Aggregator::default();
            feed.reassign(self.ctx.engine.share());
            feed.open(0, 0, 1, at_most)?;
            let (mut has_more, mut skipped, batches_before) = (true, 0, pass.batches_done);
            while has_more {
                let mut batch = feed.next()?;
                // The ranks exchange flags at every batch, so that they call the same hooks and notice a dead rank at
                // once.
                let is_signalled = signals.and_then(Signals::received).is_some();
                // A hook that has swapped the weights for the pass must get to swap them back.
                let is_changed = self.ctx.engine.model.revision() != revision_before;
                let [has_items, more, is_signalled, is_changed] =
                    self.with_batch(feed, &mut batch, |it, _, batch| {
                        let own = [batch.items() > 0, batch.has_more, is_signalled, is_changed];
                        it.ctx.engine.mesh.merge(own, |a, b| std::array::from_fn(|flag| a[flag] || b[flag]))
                    })?;
                has_more = more;
                if feed.loader.skips_corrupt {
                    skipped += self.with_batch(feed, &mut batch, |it, _, batch| {
                        it.ctx.engine.mesh.merge(batch.skipped, |a, b| a + b)
                    })?;
                }
                let is_near_end = pass.batches.is_some_and(|all| all <= pass.batches_done + GRACE_BATCHES);
                if is_signalled && has_items && !is_changed && !is_near_end {
                    self.ctx.stage = outer_stage;
                    return Ok(None);
                }
                if !has_items {
                    continue;
                }
                hook!(self, on_evaluation_batch_start, &pass)?;
                let (rows, _) = self.with_batch(feed, &mut batch, |it, feed, batch| {
                    it.evaluate_and_share(feed, batch, &mut models, &mut values)
                })?;
                if let Some(rows) = rows {
                    hook!(self, on_predictions, &pass, &rows)?;
                    kept_rows.extend(rows.0.into_iter().filter(|_| self.ctx.options.return_predictions));
                }
                pass.batches_done += 1;
                hook!(self, on_evaluation_batch_end, &pass)?;
            }
            let suffix = if has_many { format!("/{}", pass.loader) } else { String::new() };
            if skipped > 0 && pass.batches_done == batches_before && stage != Stage::SanityCheck {
                refuse!("all {skipped} {stage} items are corrupt; the warnings above say why");
            }
            let prefix = match stage {
                Stage::Test => "test",
                Stage::Predict => "predict",
                _ => "val",
            };
            let mut values = values.compute(&self.ctx.engine.mesh)?;
            values.extend(
                feed.loader.skips_corrupt.then(|| (format!("{prefix}_{SKIPPED_ITEMS}"), skipped as f64)),
            );
            for (name, value) in values.into_iter().filter(|_| stage != Stage::SanityCheck) {
                self.ctx.metrics.set(&format!("{name}{suffix}"), value);
            }
            self.ctx.lap(Activity::Logging);
        }

        hook!(self, on_evaluation_end, &pass)?;
        self.ctx.stage = outer_stage;
        Ok(Some(Evaluated { rows: kept_rows, model, revision }))
    }

    /// Predicts a training batch with the training weights, as a part of its step. It calls no hook, and returns
    /// all ranks' rows and counts.
    pub(super) fn predict_training_batch(
        &mut self,
        feed: &mut Feed,
        batch: &mut LocalBatch,
        values: &mut Aggregator,
    ) -> Result<(Rows, Counts)> {
        let engine = &self.ctx.engine;
        let mut models = engine.evaluation_models(&engine.model.for_evaluation());
        let outer_stage = std::mem::replace(&mut self.ctx.stage, Stage::Predict);
        let (rows, counts) = self.with_batch(feed, batch, |it, feed, batch| {
            batch.unload();
            let feed = feed.on_devices(it.ctx.engine.batch_devices(Stage::Predict));
            it.evaluate_and_share(&feed, batch, &mut models, values)
        })?;
        self.ctx.stage = outer_stage;
        // An evaluation halves on one rank alone, and training must not.
        let halvings = self.ctx.engine.mesh.merge(feed.halvings(), u32::max)?;
        feed.halve_to(batch, halvings);
        Ok((rows.expect("the stage predicts").0, counts))
    }

    fn with_batch<T>(
        &mut self,
        feed: &mut Feed,
        batch: &mut LocalBatch,
        mut work: impl FnMut(&mut Self, &Feed, &mut LocalBatch) -> Result<T>,
    ) -> Result<T> {
        engine::with_batch(
            &mut (self, feed),
            |(it, feed)| (&it.ctx.engine, feed),
            batch,
            |(it, feed), batch| work(it, feed, batch),
        )
    }

    /// Returns all ranks' rows and counts, if the pass predicts. In a job that may lose ranks, rank 0 takes their
    /// values too.
    fn evaluate_and_share(
        &mut self,
        feed: &Feed,
        batch: &mut LocalBatch,
        models: &mut [Model],
        values: &mut Aggregator,
    ) -> Result<(Option<Predictions>, Counts)> {
        let mut pending = self.ctx.engine.mesh.is_elastic().then(Aggregator::default);
        let (rows, counts) = self.evaluate_batch(feed, batch, models, pending.as_mut().unwrap_or(values))?;
        let gathered =
            (self.ctx.stage == Stage::Predict).then(|| self.gather_rows(rows, counts)).transpose()?;
        let (rows, counts) = gathered.unzip();
        if let Some(mut pending) = pending {
            let all = pending.merged(&self.ctx.engine.mesh)?;
            values.absorb(pending, all, &self.ctx.engine.mesh)?;
        }
        Ok((rows, counts.unwrap_or_default()))
    }

    /// Returns any predicted rows, and what the steps have counted.
    fn evaluate_batch(
        &mut self,
        feed: &Feed,
        batch: &mut LocalBatch,
        models: &mut [Model],
        values: &mut Aggregator,
    ) -> Result<(Placed, Counts)> {
        let Context { engine, progress, stage, options, .. } = &mut *self.ctx;
        let (inputs, mut placed) =
            (Inputs { task: self.hooks.task(), feed, stage: *stage, progress }, Vec::new());
        let retries = options.auto_micro_batches;
        let outputs = loop {
            let attempt = guard_own(|| {
                let mut outputs = Vec::new();
                for round in &mut batch.rounds {
                    let of_round = engine.evaluate(inputs, round, models)?;
                    if retries {
                        engine.check_round(feed, of_round.iter().flat_map(|(_, logs)| logs.tensors()))?;
                    }
                    outputs.extend(of_round);
                }
                Ok(outputs)
            });
            match attempt {
                Err(error) if retries && engine.can_retry(&error, batch) => engine.free_failed_pass(),
                outcome => break outcome?,
            }
            feed.halve(batch);
        };
        let mut counts = Counts::new();
        for ((rows, logs), micro_batch) in outputs.into_iter().zip(batch.rounds.iter().flatten()) {
            counts.extend(logs.counts);
            for mut entry in logs.entries {
                entry.weight.get_or_insert(micro_batch.items() as f64);
                values.push(entry);
            }
            // Unless there is one row for each item, all rows get the micro-batch's first position.
            let is_one_each = rows.len() == micro_batch.items();
            let positions = micro_batch
                .positions()
                .filter(|_| is_one_each)
                .chain(std::iter::repeat(micro_batch.first_position()));
            placed.extend(positions.zip(rows));
        }
        engine.end_step()?;
        values.read_if_full()?;
        self.ctx.lap(Activity::Evaluation);
        Ok((placed, counts))
    }

    fn gather_rows(&self, mut placed: Placed, mut counts: Counts) -> Result<(Predictions, Counts)> {
        if !self.ctx.engine.mesh.is_alone() {
            let name = || "passing predictions between ranks".to_owned();
            let encode =
                || placed.iter().map(|(position, row)| Ok((*position, row.as_ref().to_bytes()?))).collect();
            let all = self.ctx.engine.mesh.gather::<(Vec<_>, _)>((guard_hook(name, encode)?, counts))?;
            let (all, all_counts): (Vec<_>, Vec<_>) = all.into_iter().unzip();
            counts = all_counts.concat();
            let decode =
                |(position, bytes): (u64, Vec<u8>)| Ok((position, self.hooks.task.decode_row(&bytes)?));
            placed = guard_hook(name, || all.into_iter().flatten().map(decode).collect())?;
        }
        placed.sort_by_key(|(position, _)| *position);
        Ok((Predictions(placed.into_iter().map(|(_, row)| row).collect()), counts))
    }
}
