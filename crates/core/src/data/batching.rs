//! The size and number of a loader's batches, given the options and the number of processes.

use super::Loader;
use super::loader::Extent;
use crate::Stage;
use crate::error::{Result, refuse};
use crate::options::{Batches, MOST_ITEMS, Options};

const MOST_PARTITIONS: usize = 1 << 20;
const MOST_WORKERS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Batching {
    /// Positions in one batch, over all processes.
    pub(crate) batch: u64,
    /// The rounds into which a process splits its share of a batch.
    pub(crate) rounds: usize,
    /// The position at which an epoch ends. A stream may end sooner.
    pub(crate) end: Option<u64>,
    pub(crate) is_stream: bool,
    drop_last: bool,
}

impl Batching {
    pub(crate) fn new(loader: &Loader, options: &Options, stage: Stage, processes: usize) -> Result<Self> {
        let loader = &loader.clone().for_stage(options, stage);
        check(loader, stage)?;
        let (batch, rounds) =
            batch_and_cuts(options.batch_size.or(loader.batch_size), options, stage, processes)?;
        // Evaluation counts in global batches too, so that it sees the same items on any hardware.
        let (run_as, batch) = (batch, options.global_batch_size.map_or(batch, |global| global as u64));
        let mut end = loader.epoch_length().map(|length| length as u64);
        if let (true, Some(length)) = (loader.drop_last, &mut end) {
            if *length < batch {
                refuse!(
                    "drop_last leaves no batch of {batch} in {length} {stage} items; lower the batch size"
                );
            }
            *length -= *length % batch;
        }
        let whole = Self { batch, rounds, end, is_stream: end.is_none(), drop_last: loader.drop_last };
        let (name, limit) = match stage {
            Stage::Fit => ("limit_train_batches", options.limit_train_batches),
            Stage::SanityCheck | Stage::Validate => ("limit_val_batches", options.limit_val_batches),
            Stage::Test => ("limit_test_batches", options.limit_test_batches),
            Stage::Predict => ("limit_predict_batches", options.limit_predict_batches),
        };
        let name = if options.overfits(stage) { "overfit_batches" } else { name };
        let limited = match limit {
            None | Some(Batches::Fraction(1.0)) => whole,
            Some(part) => whole.first(whole.count(name, part)?),
        };
        Ok(Self { batch: run_as, ..limited })
    }

    /// One batch of all the loader's items. Its `batch_size` only limits how many a process takes at once.
    pub(super) fn all_at_once(loader: &Loader, least_rounds: usize, processes: usize) -> Result<Self> {
        check(loader, Stage::Fit)?;
        let Some(items) = loader.epoch_length() else {
            refuse!("an update cannot take all items of a stream; give it a source of known length");
        };
        let rounds = loader.batch_size.map_or(1, |size| items.div_ceil(size * processes)).max(least_rounds);
        Ok(Self { batch: items as u64, rounds, end: Some(items as u64), is_stream: false, drop_last: false })
    }

    /// Batches in an epoch; for a stream with a limit, the most that there can be.
    pub(crate) fn batches(&self) -> Option<u64> {
        self.end.map(|end| end.div_ceil(self.batch))
    }

    /// The same, ending after at most `batches`.
    pub(crate) fn first(self, batches: u64) -> Self {
        let limit = batches.saturating_mul(self.batch);
        Self { end: Some(self.end.map_or(limit, |end| end.min(limit))), ..self }
    }

    /// The same for an epoch that is resumed at `position`, where batches of another size may have left off.
    pub(crate) fn starting_at(self, position: u64) -> Self {
        if !self.drop_last || self.is_stream || position.is_multiple_of(self.batch) {
            return self;
        }
        Self { end: self.end.map(|end| end - end.saturating_sub(position) % self.batch), ..self }
    }

    /// Resolves `part`, the value of the option `name`, to a number of batches.
    pub(crate) fn count(&self, name: &str, part: Batches) -> Result<u64> {
        match (part, self.batches()) {
            (Batches::Count(count), _) => Ok(count),
            _ if part.is_zero() => Ok(0),
            (Batches::Fraction(_), None) => {
                refuse!(
                    "{name} = {part} is a fraction, but a stream has no known length; give a number of batches"
                )
            }
            (Batches::Fraction(fraction), Some(batches)) => match (batches as f64 * fraction) as u64 {
                0 => refuse!(
                    "{name} = {part} leaves none of the {batches} batches; give a larger fraction, or a count"
                ),
                count => Ok(count),
            },
        }
    }
}

fn batch_and_cuts(
    size: Option<usize>,
    options: &Options,
    stage: Stage,
    processes: usize,
) -> Result<(u64, usize)> {
    let accumulation = options.accumulate_grad_batches;
    match (options.global_batch_size, size) {
        (Some(global), _) if stage == Stage::Fit => {
            if let Some(size) = options.batch_size
                && accumulation > 1
                && size * processes * accumulation != global
            {
                refuse!(
                    "global_batch_size = {global} contradicts batch_size = {size} × accumulate_grad_batches = \
                     {accumulation} × {processes} processes; leave one of the three out"
                );
            }
            let needed = size.map_or(1, |size| global.div_ceil(size * processes));
            Ok((global as u64, needed.max(accumulation)))
        }
        (Some(global), None) => Ok((global.div_ceil(accumulation) as u64, 1)),
        (_, size) => Ok(((size.unwrap_or(1) * processes) as u64, 1)),
    }
}

fn check(loader: &Loader, stage: Stage) -> Result<()> {
    if let Some(size) = loader.batch_size.filter(|&size| !(1..=MOST_ITEMS).contains(&(size as u64))) {
        refuse!("the {stage} loader's batch_size = {size} is out of range; give 1 to {MOST_ITEMS}");
    }
    if loader.workers > MOST_WORKERS {
        refuse!(
            "the {stage} loader's num_workers = {} is out of range; give 0 to {MOST_WORKERS}",
            loader.workers
        );
    }
    match loader.extent {
        Extent::Indexed { len } if len == 0 || loader.epoch_length() == Some(0) => {
            refuse!("the {stage} dataset is empty; give it at least one item")
        }
        Extent::Stream { partitions, .. } if !(1..=MOST_PARTITIONS).contains(&partitions) => {
            refuse!("the {stage} stream has {partitions} partitions; give 1 to {MOST_PARTITIONS}")
        }
        Extent::Stream { .. } if loader.order.is_some() => {
            refuse!(
                "the {stage} stream cannot be shuffled by its loader; give it a `shuffle_buffer`, or in a stream of \
                 your own shuffle in `Stream::open`, with the cursor's seed"
            )
        }
        _ => Ok(()),
    }
}
