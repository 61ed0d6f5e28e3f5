//! The evaluation pass, which the sanity check, validation, `validate`, `test` and `predict` share.

use super::folder::Summary;
use super::round::Round;
use super::signals::Signals;
use super::{Origin, Run, hook};
use crate::checkpoint::Checkpoint;
use crate::data::{AnyData, Batching, Feed, LocalBatch};
use crate::error::{Error, Result, guard_hook, guard_own, refuse};
use crate::logger::{Stamp, Status};
use crate::metrics::{Aggregator, Metrics};
use crate::model::Model;
use crate::predictions::{Row, Rows};
use crate::task::AnyTask;
use crate::{Activity, Pass, Predictions, Stage, Trainer};

/// A pass with no more batches left than this is finished in spite of a signal.
const BATCHES_OF_GRACE: u64 = 2;

/// The outcome of a whole pass, besides its metrics.
pub(super) struct Evaluated {
    rows: Rows,
    pub(super) model: Model,
    /// The trained model's revision that it was, unless other weights stood in.
    pub(super) revision: Option<u64>,
}

/// Runs `validate`, `test` or `predict`.
pub(crate) fn evaluate_alone(
    trainer: &mut Trainer,
    task: Box<dyn AnyTask>,
    stage: Stage,
    origin: Origin,
    data: &dyn AnyData,
) -> Result<(Metrics, Rows)> {
    let check_data = |trainer: &Trainer| {
        if trainer.check_loaders(data, stage)? == 0 {
            refuse!("there is no {stage} data; give a loader for it");
        }
        Ok(None)
    };
    if data.is_built(stage) {
        check_data(trainer)?;
    }
    let mesh = crate::strategy::connect(&trainer.strategy, trainer.topology, &trainer.options)?;
    let (mut run, checkpoint) = Run::start(trainer, mesh, task, stage, data, origin, check_data)?;
    guard_own(|| run.evaluate_and_record(data, checkpoint)).inspect_err(|error| {
        if !run.has_ended {
            run.announce_failure(error);
            run.end_in_failure();
        }
    })
}

impl Run<'_> {
    fn evaluate_and_record(
        &mut self,
        data: &dyn AnyData,
        checkpoint: Option<Checkpoint>,
    ) -> Result<(Metrics, Rows)> {
        let stage = self.ctx.stage;
        let mut feeds = self.evaluation_feeds(data, stage)?;
        hook!(self, setup)?;
        if let Some(mut checkpoint) = checkpoint
            && let Some(state) = checkpoint.record.run.take()
        {
            self.restore_callbacks(state.callbacks, &checkpoint.take_tensor_source()?)?;
        }
        let Evaluated { rows, .. } =
            self.evaluate(stage, &mut feeds, None, None)?.expect("no signal is heeded");
        self.record_beside_fit()?;
        hook!(self, teardown)?;
        self.succeed()?;
        Ok((std::mem::take(&mut self.ctx.metrics), rows))
    }

    /// Adds the results to the folder's last step. They may be for other weights than that step's, so
    /// they never replace what training logged.
    fn record_beside_fit(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let progress = &self.ctx.progress;
        let mut summary = folder.read_summary().unwrap_or_else(|| Summary {
            status: serde_json::json!(Status::Completed),
            global_step: progress.global_step,
            epoch: progress.epoch,
            ..Summary::default()
        });
        // A killed run's logs go on past its summary, and its resume will rewind them.
        let is_unfinished = summary.status == "running";
        let mut values = self.ctx.metrics.fresh();
        values.retain(|(name, _)| self.ctx.stage == Stage::Test || !summary.metrics.contains_key(name));
        summary.metrics.extend(values.iter().map(|(name, value)| (name.clone(), Some(*value))));
        folder.write_summary(&summary)?;
        if is_unfinished {
            return Ok(());
        }
        self.open_loggers()?;
        self.record(Stamp::new(summary.global_step, summary.epoch.saturating_sub(1)), &values)?;
        self.close_loggers(Status::Completed)
    }

    /// The stage's feeds, less any that a limit of 0 turns off.
    pub(super) fn evaluation_feeds(&self, data: &dyn AnyData, stage: Stage) -> Result<Vec<Feed>> {
        let ctx = &self.ctx;
        let devices = self.slice_devices(stage);
        let feed = |loader| {
            Feed::new(loader, &ctx.options, stage, (ctx.rank(), self.trainer.topology), devices.clone())
        };
        let mut feeds = data.loaders(stage)?.into_iter().map(feed).collect::<Result<Vec<_>>>()?;
        feeds.retain(|feed| feed.batching().end != Some(0));
        let sizes: Vec<_> = feeds.iter().map(|feed| (feed.loader.size(), feed.batching().batch)).collect();
        ctx.mesh.require_agreement(|| {
            [(format!("the {stage} data and its batch size"), format!("{sizes:?}"))].into()
        })?;
        Ok(feeds)
    }

    /// Runs one pass, over at most `at_most` batches of each feed, and puts its results in the metrics.
    /// It gives `None` if one of `signals` has cut it short.
    pub(super) fn evaluate(
        &mut self,
        stage: Stage,
        feeds: &mut [Feed],
        at_most: Option<u64>,
        signals: Option<&Signals>,
    ) -> Result<Option<Evaluated>> {
        let revision_before = self.ctx.model.revision();
        let outer_stage = std::mem::replace(&mut self.ctx.stage, stage);
        let limited = |batching: Batching| at_most.map_or(batching, |batches| batching.first(batches));
        let batches = feeds.iter().map(|feed| limited(feed.batching()).batches()).sum();
        let mut pass = Pass { stage, loader: String::new(), batches_done: 0, batches };
        hook!(self, on_evaluation_start, &pass)?;

        let (model, dtype) = (self.ctx.model_to_evaluate(), self.ctx.options.precision.compute_dtype());
        let revision = self.ctx.evaluation_weights.is_none().then(|| self.ctx.model.revision());
        let mut replicas = match self.ctx.placement {
            Some(_) => vec![model.for_evaluation_in(dtype)],
            None => {
                self.ctx.lanes.iter().map(|lane| model.for_evaluation_in(dtype).on(&lane.device)).collect()
            }
        };
        let (mut kept_rows, has_many) = (Rows::new(), feeds.len() > 1);
        for feed in feeds {
            pass.loader.clone_from(&feed.loader.name);
            let mut ledger = Aggregator::default();
            feed.open(0, 0, 1, at_most)?;
            let mut has_more = true;
            while has_more {
                let mut draw = feed.next()?;
                // Meeting at every batch keeps hooks in step, and a dead rank is noticed at once.
                let is_signalled = signals.and_then(Signals::received).is_some();
                // A hook that has swapped the weights for the pass must get to swap them back.
                let is_changed = self.ctx.model.revision() != revision_before;
                let own = [draw.items() > 0, draw.has_more, is_signalled, is_changed];
                let [has_items, more, is_signalled, is_changed] =
                    self.ctx.mesh.merge(own, |a, b| std::array::from_fn(|flag| a[flag] || b[flag]))?;
                has_more = more;
                let is_near_end = pass.batches.is_some_and(|all| all <= pass.batches_done + BATCHES_OF_GRACE);
                if is_signalled && has_items && !is_changed && !is_near_end {
                    self.ctx.stage = outer_stage;
                    return Ok(None);
                }
                if !has_items {
                    continue;
                }
                hook!(self, on_evaluation_batch_start, &pass)?;
                let rows = self.evaluate_batch(feed, &mut draw, &mut replicas, &mut ledger)?;
                if stage == Stage::Predict {
                    let rows = self.gather_rows(rows)?;
                    hook!(self, on_predictions, &pass, &rows)?;
                    kept_rows.extend(rows.0.into_iter().filter(|_| self.ctx.options.return_predictions));
                }
                pass.batches_done += 1;
                hook!(self, on_evaluation_batch_end, &pass)?;
            }
            let suffix = if has_many { format!("/{}", pass.loader) } else { String::new() };
            for (name, value) in
                ledger.compute(&self.ctx.mesh)?.into_iter().filter(|_| stage != Stage::SanityCheck)
            {
                self.ctx.metrics.set(&format!("{name}{suffix}"), value);
            }
            self.ctx.timeline.lap(Activity::Logging);
        }

        hook!(self, on_evaluation_end, &pass)?;
        self.ctx.stage = outer_stage;
        Ok(Some(Evaluated { rows: kept_rows, model, revision }))
    }

    /// Returns any predicted rows, each with the position of its item.
    fn evaluate_batch(
        &mut self,
        feed: &Feed,
        draw: &mut LocalBatch,
        replicas: &mut [Model],
        ledger: &mut Aggregator,
    ) -> Result<Vec<(u64, Box<dyn Row>)>> {
        let (task, mut placed) = (self.task.as_ref(), Vec::new());
        for slices in &mut draw.rounds {
            let mut round = Round { feed, slices, replicas };
            let outputs = round.run(&mut self.ctx, &mut self.draws[1], |model, batch, step| {
                task.evaluate(model, batch, step)
            })?;
            for ((rows, notes), slice) in outputs.into_iter().zip(slices.iter()) {
                for mut entry in notes.entries {
                    entry.weight.get_or_insert(slice.items() as f64);
                    ledger.push(entry);
                }
                // Rows that are not one to an item stay together, where their slice starts.
                let is_one_each = rows.len() == slice.items();
                let positions = slice
                    .positions()
                    .filter(|_| is_one_each)
                    .chain(std::iter::repeat(slice.first_position()));
                placed.extend(positions.zip(rows));
            }
        }
        self.ctx.lanes.iter().try_for_each(|lane| lane.processor.end_step()).map_err(Error::Device)?;
        ledger.read_if_full()?;
        self.ctx.timeline.lap(Activity::Evaluation);
        Ok(placed)
    }

    fn gather_rows(&self, mut placed: Vec<(u64, Box<dyn Row>)>) -> Result<Predictions> {
        if self.ctx.mesh.size() > 1 {
            let name = || "passing predictions between ranks".to_owned();
            let encode =
                || placed.iter().map(|(position, row)| Ok((*position, row.as_ref().to_bytes()?))).collect();
            let all = self.ctx.mesh.gather::<Vec<_>>(guard_hook(name, encode)?)?;
            let decode = |(position, bytes): (u64, Vec<u8>)| Ok((position, self.task.decode_row(&bytes)?));
            placed = guard_hook(name, || all.into_iter().flatten().map(decode).collect())?;
        }
        placed.sort_by_key(|(position, _)| *position);
        Ok(Predictions(placed.into_iter().map(|(_, row)| row).collect()))
    }
}
