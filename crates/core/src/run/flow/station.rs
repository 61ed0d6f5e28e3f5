//! The forward and backward passes of one device's stages.
//!
//! The graph is cut after every stage, and not only between devices. The arithmetic then does not
//! depend on the balance, so a run resumes exactly even when the balance is measured anew.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use burn::tensor::{Device, Tensor};

use super::{BorderGradients, Line, Root};
use crate::data::AnyBatch;
use crate::error::{Error, guard};
use crate::model::Model;
use crate::model::detach_to;
use crate::options::Recompute;
use crate::pipeline::Activations;
use crate::precision::widen;
use crate::rng::RngGuard;
use crate::run::lanes::Lane;
use crate::run::round::{Failure, StepFn};
use crate::step::StepLogs;
use crate::{Parameter, Stage, Tensors, seed};

/// A device's views of the replica. They share its storage.
pub(super) struct Models {
    /// It has leaves of its own, so that no graph, with its lock, is ever shared between two threads.
    recording: Model,
    recomputation: Option<Recomputation>,
}

struct Recomputation {
    /// It records nothing, and updates the replica's buffers.
    first: Model,
    /// It records, and updates buffers that are thrown away.
    second: Model,
}

impl Models {
    pub(super) fn for_training(
        replica: &Model,
        lane: &Lane,
        recompute: Recompute,
        is_trained: impl Fn(usize) -> bool + Copy,
    ) -> Self {
        let device = &lane.training_device;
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
enum Kept {
    Graph(Graph),
    Input(Activations),
}

struct Graph {
    inputs: Vec<Tensor<1>>,
    outputs: Vec<Tensor<1>>,
}

pub(super) struct Station<'a> {
    line: &'a Line<'a>,
    lane: &'a Lane,
    stages: Range<usize>,
    models: Models,
    /// For each chunk in flight, oldest first, what each stage kept.
    kept: VecDeque<Vec<(usize, Kept)>>,
    /// Each stage has its own sum, so that a shared weight's gradient does not depend on the balance.
    gradients: Vec<Tensors>,
    times: Vec<Duration>,
    has_drawn: bool,
}

/// What one device has made of a round.
pub(super) struct Finished<T> {
    pub(super) outputs: Vec<(T, StepLogs)>,
    /// For each of its stages, as are the `times`.
    pub(super) gradients: Vec<Tensors>,
    pub(super) times: Vec<Duration>,
    pub(super) has_drawn: bool,
}

impl<'a> Station<'a> {
    pub(super) fn new(line: &'a Line<'a>, lane: &'a Lane, stages: Range<usize>, models: Models) -> Self {
        let is_foreign = |parameter: &Parameter| !stages.contains(&line.placement.stage_of(parameter.path()));
        let models = models.borrowing(lane.device_for(line.calls.setting.stage), is_foreign);
        let gradients = vec![Tensors::empty(models.recording.layout().clone()); stages.len()];
        let times = vec![Duration::ZERO; stages.len()];
        Self { line, lane, stages, models, kept: VecDeque::new(), gradients, times, has_drawn: false }
    }

    pub(super) fn chunks(&self) -> usize {
        self.line.calls.slices.len()
    }

    /// Runs this device's stages, except the model's last.
    pub(super) fn forward(
        &mut self,
        chunk: usize,
        mut activations: Activations,
    ) -> Result<Activations, Failure> {
        let is_recomputed = match self.line.recompute {
            Recompute::Always => true,
            Recompute::ExceptLast => chunk + 1 < self.chunks(),
            Recompute::Never => false,
        };
        let mut kept = Vec::new();
        for stage in self.stages.start..self.stages.end.min(self.line.chain.len() - 1) {
            let goes_backward = self.line.first_trained.is_some_and(|first| stage >= first);
            let pass = if is_recomputed && goes_backward { Pass::First } else { Pass::Only };
            let (output, graph) =
                self.run(stage, chunk, &activations, pass).map_err(|cause| (chunk, cause))?;
            let input = std::mem::replace(&mut activations, output);
            if pass == Pass::First {
                kept.push((stage, Kept::Input(input)));
            } else if goes_backward {
                kept.push((stage, Kept::Graph(graph)));
            } else if let Some(tracked) = graph.outputs.into_iter().find(Tensor::is_tracked) {
                // Nothing of its own trains, so it has used another stage's weight, which this names.
                self.differentiate(stage, tracked.sum(), Vec::new(), pass).map_err(|cause| (chunk, cause))?;
            }
        }
        self.kept.push_back(kept);
        Ok(activations)
    }

    /// Calls the task's step, and with a `root` goes back through the last stage.
    pub(super) fn step<T>(
        &mut self,
        chunk: usize,
        input: Activations,
        batch: AnyBatch,
        step: &impl StepFn<T>,
        root: Option<Root<'_, T>>,
    ) -> Result<((T, StepLogs), BorderGradients), Failure> {
        let (calls, last) = (self.line.calls, self.line.chain.len() - 1);
        let work = || {
            let (input, inputs) = self.enter(last, &input, Pass::Only)?;
            let called =
                calls.call(self.lane, chunk, &self.models.recording, batch, Some((last, input)), step)?;
            self.has_drawn |= called.has_drawn;
            self.clock(last, called.began)?;
            let gradients = match root.and_then(|root| root(&called.output, calls.slices[chunk].items)) {
                Some(_) if !called.has_run_stages => bail!(Error::Config(
                    "in a pipeline, `training_step` must get the model's output from `step.run_stages()`"
                        .to_owned()
                )),
                Some(loss) => self.differentiate(last, loss, inputs, Pass::Only)?,
                None => BorderGradients::new(),
            };
            Ok(((called.output, called.notes), gradients))
        };
        guard(work).map_err(|cause| (chunk, cause))
    }

    /// Goes back through what [`forward`](Self::forward) ran for the oldest chunk in flight.
    pub(super) fn backward(
        &mut self,
        chunk: usize,
        gradients: BorderGradients,
    ) -> Result<BorderGradients, Failure> {
        let kept = self.kept.pop_front().expect("a chunk goes forward first");
        let through = |gradients: BorderGradients, (stage, kept): (usize, Kept)| {
            if gradients.iter().all(Option::is_none) {
                return Ok(BorderGradients::new());
            }
            let (Graph { inputs, outputs }, pass) = match kept {
                Kept::Graph(graph) => (graph, Pass::Only),
                Kept::Input(input) => (self.run(stage, chunk, &input, Pass::Second)?.1, Pass::Second),
            };
            // burn only differentiates a scalar. This one's gradient at each output is the given one.
            let terms = outputs.into_iter().zip(gradients).filter_map(|(output, gradient)| {
                let gradient =
                    detach_to(gradient.filter(|_| output.is_tracked())?, &self.lane.training_device);
                Some(widen((output * gradient).sum()))
            });
            match self.in_backward(stage, || terms.reduce(|sum, term| sum + term))? {
                Some(root) => self.differentiate(stage, root, inputs, pass),
                None => Ok(BorderGradients::new()),
            }
        };
        kept.into_iter().rev().try_fold(gradients, through).map_err(|cause| (chunk, cause))
    }

    pub(super) fn finish<T>(self, outputs: Vec<(T, StepLogs)>) -> Finished<T> {
        Finished { outputs, gradients: self.gradients, times: self.times, has_drawn: self.has_drawn }
    }

    fn model(&self, pass: Pass) -> &Model {
        match (pass, &self.models.recomputation) {
            (Pass::First, Some(models)) => &models.first,
            (Pass::Second, Some(models)) => &models.second,
            _ => &self.models.recording,
        }
    }

    fn enter(&self, stage: usize, input: &Activations, pass: Pass) -> Result<(Activations, Vec<Tensor<1>>)> {
        let follows_trained = self.line.first_trained.is_some_and(|first| stage > first);
        let device = self.lane.device_for(self.line.calls.setting.stage);
        guard(|| Ok(input.enter(device, follows_trained && pass != Pass::First)))
            .with_context(|| format!("passing tensors to the stage `{}`", self.line.chain.name(stage)))
    }

    fn in_backward<T>(&self, stage: usize, work: impl FnOnce() -> T) -> Result<T> {
        guard(|| Ok(work()))
            .with_context(|| format!("in the backward pass of the stage `{}`", self.line.chain.name(stage)))
    }

    /// Every pass of a stage over a chunk has the same seed.
    fn run(
        &mut self,
        stage: usize,
        chunk: usize,
        input: &Activations,
        pass: Pass,
    ) -> Result<(Activations, Graph)> {
        let (Line { calls, chain, .. }, lane) = (self.line, self.lane);
        let (input, inputs) = self.enter(stage, input, pass)?;
        let turn =
            RngGuard::take(&lane.device, calls.rng_mode, seed::of_stage(calls.slices[chunk].seed, stage));
        let start = Instant::now();
        let output = chain.forward(stage, self.model(pass).module(), input)?;
        self.has_drawn |= turn.end();
        self.clock(stage, start)?;
        let outputs = if calls.setting.stage == Stage::Fit { output.floats() } else { Vec::new() };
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
        let (Line { chain, placement, .. }, start) = (self.line, Instant::now());
        let mut found = self.in_backward(stage, || root.backward())?;
        let mut own = Tensors::empty(self.models.recording.layout().clone());
        self.model(pass).take_gradients(&mut found, &mut own);
        let is_undeclared = |path: &&str| !placement.is_used_by(path, stage);
        if let Some(path) = own.iter().map(|(parameter, _)| parameter.path()).find(is_undeclared) {
            let or_loss = if stage + 1 == chain.len() { ", or the loss," } else { "" };
            bail!(Error::Config(format!(
                "the stage `{}`{or_loss} uses `{path}` of the stage `{}`; declare that with `sharing`",
                chain.name(stage),
                chain.name(placement.stage_of(path))
            )));
        }
        self.gradients[stage - self.stages.start].add_all(own);
        self.clock(stage, start)?;
        Ok(inputs.iter().map(|leaf| leaf.grad_remove(&mut found)).collect())
    }

    fn clock(&mut self, stage: usize, start: Instant) -> Result<()> {
        if self.line.is_timed {
            self.lane.device.sync()?;
            self.times[stage - self.stages.start] += start.elapsed();
        }
        Ok(())
    }
}

/// Which run of a stage on a chunk this is.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Only,
    First,
    Second,
}
