//! What a step is told about its micro-batch, and what it reports back.

use std::any::type_name;

use anyhow::{Context, Result};
use burn::module::Module;
use burn::tensor::{Device, FloatDType, Tensor};

use crate::metrics::{Entry, Metric, Reading};
use crate::model::AnyModule;
use crate::pipeline::{Activations, AnyStages, Carry};
use crate::rng::RngGuard;
use crate::seed::{self, HostRng, Purpose};
use crate::suggest::suggest;
use crate::{Companions, Progress, Stage};

/// A micro-batch's mean loss, and how much it counts.
///
/// The update follows the weighted mean over all micro-batches of the global batch, so it does not depend on
/// how the batch was split. `tensor.into()` weighs a micro-batch by its number of items.
#[must_use]
pub struct Loss {
    pub(crate) mean: Option<Tensor<1>>,
    pub(crate) count: Option<usize>,
}

impl Loss {
    /// A loss that is the mean over `count` things, such as the micro-batch's unpadded tokens.
    pub fn mean_over(mean: Tensor<1>, count: usize) -> Self {
        Self { mean: (count > 0).then_some(mean), count: Some(count) }
    }

    /// Leaves this micro-batch out of the update. When every micro-batch is skipped there is no update.
    pub fn skip() -> Self {
        Self { mean: None, count: None }
    }
}

impl From<Tensor<1>> for Loss {
    fn from(mean: Tensor<1>) -> Self {
        Self { mean: Some(mean), count: None }
    }
}

/// A value to log: a number, or a tensor, which stays on its device until a logger needs it. A tensor
/// of several elements logs their mean.
pub struct Value(pub(crate) Reading);

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self(Reading::Host(number))
    }
}

impl From<f32> for Value {
    fn from(number: f32) -> Self {
        f64::from(number).into()
    }
}

impl From<Tensor<1>> for Value {
    fn from(tensor: Tensor<1>) -> Self {
        let tensor = tensor.without_autodiff();
        Self(Reading::Device(if tensor.dims() == [1] { tensor } else { tensor.mean() }))
    }
}

impl From<&Tensor<1>> for Value {
    fn from(tensor: &Tensor<1>) -> Self {
        tensor.clone().into()
    }
}

/// A value that was just logged, whose averaging can still be adjusted.
pub struct Logged<'a>(&'a mut Entry);

impl Logged<'_> {
    /// Sets its weight in the mean. The default is the weight of the micro-batch's loss, which is 0 for a
    /// skipped micro-batch, and in evaluation its items.
    pub fn weight(self, weight: f64) -> Self {
        self.0.weight = Some(weight);
        self
    }

    /// In training, reports the mean over the epoch at its end, in place of a value at each log step.
    pub fn per_epoch(self) -> Self {
        self.0.per_epoch = true;
        self
    }
}

/// The result of [`Step::gather`].
#[non_exhaustive]
pub struct Gathered<const D: usize> {
    /// Every device's rows, in the order of the devices.
    pub tensor: Tensor<D>,
    /// The index of this device's first row.
    pub offset: usize,
}

/// What all micro-batches of one round have in common.
#[derive(Clone, Copy)]
pub(crate) struct StepInfo<'a> {
    pub(crate) stage: Stage,
    pub(crate) dtype: FloatDType,
    pub(crate) progress: &'a Progress,
    pub(crate) phase: &'a str,
    pub(crate) loader: &'a str,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
}

/// What a step has logged and counted.
#[derive(Default)]
pub(crate) struct StepLogs {
    pub(crate) entries: Vec<Entry>,
    pub(crate) counts: Vec<(String, u64)>,
}

impl StepLogs {
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor<1>> {
        self.entries.iter().filter_map(|entry| match &entry.reading {
            Reading::Device(tensor) => Some(tensor),
            Reading::Host(_) | Reading::Tracked(_) => None,
        })
    }
}

/// The stages that a step has yet to run: all of them, or in a pipeline the last.
pub(crate) struct StagesLeft<'a> {
    pub(crate) stages: &'a AnyStages,
    pub(crate) model: &'a dyn AnyModule,
    pub(crate) first: usize,
    pub(crate) input: Activations,
}

/// What one call of a task's step can see, and where it logs.
pub struct Step<'a> {
    pub(crate) info: StepInfo<'a>,
    pub(crate) device: &'a Device,
    pub(crate) companions: &'a Companions,
    pub(crate) items: usize,
    pub(crate) seed: u64,
    pub(crate) host_rng: Option<HostRng>,
    pub(crate) device_rng: RngGuard<'a>,
    pub(crate) stages: Option<StagesLeft<'a>>,
    pub(crate) logs: StepLogs,
}

impl<'a> Step<'a> {
    /// The device that holds this micro-batch and its replica of the model; in a pipeline, the last stage.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// The float type that the model computes in. Cast its float inputs to this, and its outputs to f32
    /// before the loss.
    pub fn dtype(&self) -> FloatDType {
        self.info.dtype
    }

    /// What the trainer is doing.
    pub fn stage(&self) -> Stage {
        self.info.stage
    }

    /// Where training stands. A training step does not count itself.
    pub fn progress(&self) -> &'a Progress {
        self.info.progress
    }

    /// The running [phase](crate::Optimization::phases). It is empty with one optimizer.
    pub fn phase(&self) -> &'a str {
        self.info.phase
    }

    /// The name of the loader that this micro-batch came from.
    pub fn loader(&self) -> &'a str {
        self.info.loader
    }

    /// Items in this micro-batch; never 0.
    pub fn items(&self) -> usize {
        self.items
    }

    /// This process's rank. A rank with an empty micro-batch runs no step, so the only collective that a
    /// step may make is [`gather`](Self::gather).
    pub fn rank(&self) -> usize {
        self.info.rank
    }

    /// Processes in the job.
    pub fn world_size(&self) -> usize {
        self.info.world_size
    }

    /// Joins `rows` with those of the micro-batches that the other devices run at the same time, along the first
    /// axis, as for the negatives of a contrastive loss. Each device's loss sends gradients to all of them.
    ///
    /// The devices may have different numbers of rows. One that has no items, or whose step does not call this,
    /// adds none. It does not reach across `accumulate_grad_batches`, and a pipeline refuses it.
    #[doc(alias = "all_gather")]
    pub fn gather<const D: usize>(&self, rows: Tensor<D>) -> Result<Gathered<D>> {
        fulmen_autodiff::internal::gather(rows).map(|(tensor, offset)| Gathered { tensor, offset })
    }

    /// A host generator derived from the seed, the step, the phase and the micro-batch.
    pub fn rng(&mut self) -> &mut HostRng {
        self.host_rng.get_or_insert_with(|| seed::host_rng(seed::derive(self.seed, Purpose::Host, &[])))
    }

    /// The result of [the task's stages](crate::Task::configure_stages) for this micro-batch, whose type `T` is
    /// what the last one returns. A step can call it once.
    pub fn run_stages<T: Carry>(&mut self) -> Result<T> {
        let StagesLeft { stages, model, first, input } = self.stages.take().context(
            "there are no stages to run; implement `Task::configure_stages`, and call `run_stages` once a step",
        )?;
        let output = (first..stages.len()).try_fold(input, |input, stage| {
            self.device_rng.seed(seed::of_stage(self.seed, stage));
            stages.forward(stage, model, input)
        })?;
        output
            .open()
            .with_context(|| format!("the stages give a {}, not a {}", stages.output, type_name::<T>()))
    }

    /// A module from [`Task::configure_companions`](crate::Task::configure_companions).
    pub fn companion<M: Module + 'static>(&self, name: &str) -> Result<&'a M> {
        let all = &self.companions.modules;
        let known = || suggest(name, all.keys().map(String::as_str));
        let companion =
            all.get(name).with_context(|| format!("no companion is called `{name}`; {}", known()))?;
        companion
            .downcast_ref()
            .with_context(|| format!("the companion `{name}` is not a {}", type_name::<M>()))
    }

    /// Logs a value under `name`. Its weighted mean over all micro-batches and ranks is reported: in training
    /// for the global batch at each log step, and in evaluation for the whole pass.
    pub fn log(&mut self, name: &str, value: impl Into<Value>) -> Logged<'_> {
        let entry = Entry { name: name.to_owned(), reading: value.into().0, weight: None, per_epoch: false };
        Logged(self.logs.entries.push_mut(entry))
    }

    /// Feeds `input` to the metric called `name`, which starts as `empty`. It is computed over all
    /// micro-batches and ranks at the end of the training epoch or of the evaluation pass.
    pub fn track<M: Metric>(&mut self, name: &str, empty: M, input: M::Input) {
        let reading = Reading::tracked(empty, input);
        self.logs.entries.push(Entry { name: name.to_owned(), reading, weight: None, per_epoch: true });
    }

    /// Adds to a saved counter, such as `tokens`. Evaluation passes do not count.
    pub fn count(&mut self, name: &str, amount: u64) {
        self.logs.counts.push((name.to_owned(), amount));
    }

    pub(crate) fn rename_prefix(&mut self, from: &str, to: &str) {
        for entry in self.logs.entries.iter_mut().filter(|entry| entry.name.starts_with(from)) {
            entry.name.replace_range(..from.len(), to);
        }
    }
}
