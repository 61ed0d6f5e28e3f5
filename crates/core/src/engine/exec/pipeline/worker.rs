//! The forward and backward passes of one device's stages.
//!
//! The graph is cut after every stage, and not only between devices. The arithmetic then does not
//! depend on the balance, so a run resumes exactly even when the balance is measured anew.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use burn::tensor::{Device, Tensor};
use fulmen_autodiff::internal::in_scope;

use crate::data::AnyBatch;
use crate::engine::device::LocalDevice;
use crate::engine::exec::caller::{Failure, StepCaller, StepFn};
use crate::error::{Error, guard};
use crate::model::{Model, detach_to};
use crate::options::Recompute;
use crate::pipeline::{Activations, AnyStages, Placement};
use crate::precision::widen;
use crate::rng::RngGuard;
use crate::step::StepLogs;
use crate::{Parameter, Stage, Tensors, seed};

/// From a step's output, the scalar to differentiate, unless the chunk is skipped.
pub(super) type LossFn<'a, T> = &'a (dyn Fn(&T) -> Option<Tensor<1>> + Sync);

/// The gradient of each float tensor that passes between two stages. It is empty when none has one.
pub(super) type BorderGradients = Vec<Option<Tensor<1>>>;

/// What the workers of one round share.
pub(super) struct Pipeline<'a> {
    pub(super) caller: &'a StepCaller<'a>,
    pub(super) stages: &'a AnyStages,
    pub(super) placement: &'a Placement,
    pub(super) recompute: Recompute,
    /// The first stage with a trained parameter, where the backward pass ends. There is none in evaluation.
    pub(super) first_trained: Option<usize>,
    pub(super) is_timed: bool,
}

/// A device's views of the replica. They share its storage.
pub(super) struct Models {
    /// For passes that record a graph. It has its own leaves, because two threads must not share a graph's lock.
    recording: Model,
    recomputation: Option<Recomputation>,
}

struct Recomputation {
    /// For the first pass, which records no graph and updates the replica's buffers.
    first: Model,
    /// For the second pass, which records a graph. Its changes to buffers are thrown away.
    second: Model,
}

impl Models {
    pub(super) fn for_training(
        replica: &Model,
        device: &LocalDevice,
        recompute: Recompute,
        is_trained: impl Fn(usize) -> bool + Copy,
    ) -> Self {
        let device = &device.training_device;
        let recomputation = (recompute != Recompute::Never).then(|| Recomputation {
            first: replica.shared().with_leaves(device, |_| false),
            second: replica.for_evaluation().with_leaves(device, is_trained),
        });
        Self { recording: replica.shared().with_leaves(device, is_trained), recomputation }
    }

    pub(super) fn for_evaluation(replica: &Model) -> Self {
        Self { recording: replica.shared(), recomputation: None }
    }

    fn borrowing(self, device: &Device, foreign: impl Fn(&Parameter) -> bool + Copy) -> Self {
        let borrowing = |model: Model| model.borrowing(device, foreign);
        let recomputation = self.recomputation.map(|Recomputation { first, second }| Recomputation {
            first: borrowing(first),
            second: borrowing(second),
        });
        Self { recording: borrowing(self.recording), recomputation }
    }
}

/// What a stage keeps of one chunk for the backward pass.
enum Saved {
    Graph(Graph),
    Input(Activations),
}

struct Graph {
    inputs: Vec<Tensor<1>>,
    outputs: Vec<Tensor<1>>,
}

pub(super) struct StageWorker<'a> {
    pipeline: &'a Pipeline<'a>,
    device: &'a LocalDevice,
    /// The stages on this device.
    own: Range<usize>,
    models: Models,
    /// For each chunk in flight, oldest first, what each stage saved.
    saved: VecDeque<Vec<(usize, Saved)>>,
    /// Each stage has its own sum, so that a shared weight's gradient does not depend on the balance.
    gradients: Vec<Tensors>,
    times: Vec<Duration>,
    has_drawn: bool,
}

/// One device's results for a round.
pub(super) struct WorkerOutput<T> {
    pub(super) outputs: Vec<(T, StepLogs)>,
    /// One for each of its stages. So are the `times`.
    pub(super) gradients: Vec<Tensors>,
    pub(super) times: Vec<Duration>,
    pub(super) has_drawn: bool,
}

impl<'a> StageWorker<'a> {
    pub(super) fn new(
        pipeline: &'a Pipeline<'a>,
        device: &'a LocalDevice,
        own: Range<usize>,
        models: Models,
    ) -> Self {
        let is_foreign =
            |parameter: &Parameter| !own.contains(&pipeline.placement.stage_of(parameter.path()));
        let models = models.borrowing(device.for_stage(pipeline.caller.info.stage), is_foreign);
        let gradients = vec![Tensors::empty(models.recording.layout().clone()); own.len()];
        let times = vec![Duration::ZERO; own.len()];
        Self { pipeline, device, own, models, saved: VecDeque::new(), gradients, times, has_drawn: false }
    }

    pub(super) fn chunks(&self) -> usize {
        self.pipeline.caller.micro_batches.len()
    }

    /// Runs this device's stages, except the model's last.
    pub(super) fn forward(
        &mut self,
        chunk: usize,
        mut activations: Activations,
    ) -> Result<Activations, Failure> {
        let is_recomputed = match self.pipeline.recompute {
            Recompute::Always => true,
            Recompute::ExceptLast => chunk + 1 < self.chunks(),
            Recompute::Never => false,
        };
        let mut saved = Vec::new();
        for stage in self.own.start..self.own.end.min(self.pipeline.stages.len() - 1) {
            let goes_backward = self.pipeline.first_trained.is_some_and(|first| stage >= first);
            let pass = if is_recomputed && goes_backward { Pass::First } else { Pass::Only };
            let (output, graph) =
                self.run(stage, chunk, &activations, pass).map_err(|cause| (chunk, cause))?;
            let input = std::mem::replace(&mut activations, output);
            if pass == Pass::First {
                saved.push((stage, Saved::Input(input)));
            } else if goes_backward {
                saved.push((stage, Saved::Graph(graph)));
            } else if let Some(tracked) = graph.outputs.into_iter().find(Tensor::is_tracked) {
                // This stage trains nothing, so a tracked output means that it used another stage's weight.
                // The backward pass finds that weight and fails with its name.
                self.differentiate(stage, tracked.sum(), Vec::new(), pass).map_err(|cause| (chunk, cause))?;
            }
        }
        self.saved.push_back(saved);
        Ok(activations)
    }

    /// Calls the task's step, and with a `loss_fn` runs the last stage's backward pass.
    pub(super) fn step<T>(
        &mut self,
        chunk: usize,
        input: Activations,
        batch: AnyBatch,
        step_fn: StepFn<T>,
        loss_fn: Option<LossFn<T>>,
    ) -> Result<((T, StepLogs), BorderGradients), Failure> {
        let (caller, last) = (self.pipeline.caller, self.pipeline.stages.len() - 1);
        let work = || {
            let (input, inputs) = self.enter(last, &input, Pass::Only)?;
            let result = caller.call(
                self.device,
                chunk,
                &self.models.recording,
                batch,
                Some((last, input)),
                step_fn,
            )?;
            self.has_drawn |= result.has_drawn;
            self.add_time(last, result.began)?;
            let gradients = match loss_fn.and_then(|loss_fn| loss_fn(&result.output)) {
                Some(_) if !result.has_run_stages => bail!(Error::Config(
                    "in a pipeline, `training_step` must get the model's output from `step.run_stages()`"
                        .to_owned()
                )),
                Some(loss) => self.differentiate(last, loss, inputs, Pass::Only)?,
                None => BorderGradients::new(),
            };
            Ok(((result.output, result.logs), gradients))
        };
        guard(work).map_err(|cause| (chunk, cause))
    }

    /// The backward pass of what [`forward`](Self::forward) ran for the oldest chunk in flight.
    pub(super) fn backward(
        &mut self,
        chunk: usize,
        gradients: BorderGradients,
    ) -> Result<BorderGradients, Failure> {
        let saved = self.saved.pop_front().expect("a chunk goes forward first");
        let through = |gradients: BorderGradients, (stage, saved): (usize, Saved)| {
            if gradients.iter().all(Option::is_none) {
                return Ok(BorderGradients::new());
            }
            let (Graph { inputs, outputs }, pass) = match saved {
                Saved::Graph(graph) => (graph, Pass::Only),
                Saved::Input(input) => (self.run(stage, chunk, &input, Pass::Second)?.1, Pass::Second),
            };
            // burn only differentiates a scalar, so build sum(output * gradient), whose gradients are the given ones.
            let terms = outputs.into_iter().zip(gradients).filter_map(|(output, gradient)| {
                let gradient =
                    detach_to(gradient.filter(|_| output.is_tracked())?, &self.device.training_device);
                Some(widen((output * gradient).sum()))
            });
            match self.in_backward(stage, || terms.reduce(|sum, term| sum + term))? {
                Some(root) => self.differentiate(stage, root, inputs, pass),
                None => Ok(BorderGradients::new()),
            }
        };
        saved.into_iter().rev().try_fold(gradients, through).map_err(|cause| (chunk, cause))
    }

    pub(super) fn finish<T>(self, outputs: Vec<(T, StepLogs)>) -> WorkerOutput<T> {
        WorkerOutput { outputs, gradients: self.gradients, times: self.times, has_drawn: self.has_drawn }
    }

    fn model(&self, pass: Pass) -> &Model {
        match (pass, &self.models.recomputation) {
            (Pass::First, Some(models)) => &models.first,
            (Pass::Second, Some(models)) => &models.second,
            _ => &self.models.recording,
        }
    }

    fn enter(&self, stage: usize, input: &Activations, pass: Pass) -> Result<(Activations, Vec<Tensor<1>>)> {
        let follows_trained = self.pipeline.first_trained.is_some_and(|first| stage > first);
        let device = self.device.for_stage(self.pipeline.caller.info.stage);
        guard(|| Ok(input.enter(device, follows_trained && pass != Pass::First)))
            .with_context(|| format!("passing tensors to the stage `{}`", self.pipeline.stages.name(stage)))
    }

    fn in_backward<T>(&self, stage: usize, work: impl FnOnce() -> T) -> Result<T> {
        guard(|| Ok(work())).with_context(|| {
            format!("in the backward pass of the stage `{}`", self.pipeline.stages.name(stage))
        })
    }

    /// Every pass of a stage over a chunk has the same seed.
    fn run(
        &mut self,
        stage: usize,
        chunk: usize,
        input: &Activations,
        pass: Pass,
    ) -> Result<(Activations, Graph)> {
        let (Pipeline { caller, stages, .. }, device) = (self.pipeline, self.device);
        let (input, inputs) = self.enter(stage, input, pass)?;
        let rng = RngGuard::take(
            &device.device,
            caller.rng_mode,
            seed::of_stage(caller.micro_batches[chunk].seed, stage),
        );
        let start = Instant::now();
        let forward = || stages.forward(stage, self.model(pass).module(), input);
        let output = in_scope(Arc::new(caller.host.clone()), [], forward).0?;
        self.has_drawn |= rng.end();
        self.add_time(stage, start)?;
        let outputs = if caller.info.stage == Stage::Fit { output.floats() } else { Vec::new() };
        Ok((output, Graph { inputs, outputs }))
    }

    /// Adds the gradients of a stage's parameters to the sum, and returns those of its `inputs`.
    fn differentiate(
        &mut self,
        stage: usize,
        root: Tensor<1>,
        inputs: Vec<Tensor<1>>,
        pass: Pass,
    ) -> Result<BorderGradients> {
        let (Pipeline { stages, placement, .. }, start) = (self.pipeline, Instant::now());
        let mut found = self.in_backward(stage, || root.backward())?;
        let mut gradients = Tensors::empty(self.models.recording.layout().clone());
        self.model(pass).take_gradients(&mut found, &mut gradients);
        let is_undeclared = |path: &&str| !placement.is_used_by(path, stage);
        if let Some(path) = gradients.iter().map(|(parameter, _)| parameter.path()).find(is_undeclared) {
            let or_loss = if stage + 1 == stages.len() { ", or the loss," } else { "" };
            bail!(Error::Config(format!(
                "the stage `{}`{or_loss} uses `{path}` of the stage `{}`; declare that with `sharing`",
                stages.name(stage),
                stages.name(placement.stage_of(path))
            )));
        }
        self.gradients[stage - self.own.start].add_all(gradients);
        self.add_time(stage, start)?;
        Ok(inputs.iter().map(|leaf| leaf.grad_remove(&mut found)).collect())
    }

    fn add_time(&mut self, stage: usize, start: Instant) -> Result<()> {
        if self.pipeline.is_timed {
            self.device.device.sync()?;
            self.times[stage - self.own.start] += start.elapsed();
        }
        Ok(())
    }
}

/// Which forward pass of a stage on a chunk this is. With recomputation there are two.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Only,
    First,
    Second,
}
