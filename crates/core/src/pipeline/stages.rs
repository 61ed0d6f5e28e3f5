//! The description of a staged forward pass.

use std::any::{Any, type_name};
use std::marker::PhantomData;

use anyhow::{Context, Result};
use burn::tensor::FloatDType;

use super::{Activations, Carry};
use crate::error::guard;
use crate::model::AnyModule;
use crate::pattern::matches;

/// The forward pass of a model `M` on a batch `B`, in stages.
#[doc(alias = "Pipe")]
pub struct Stages<M, B> {
    pub(crate) erased: AnyStages,
    types: PhantomData<fn(&M, &B)>,
}

/// [`Stages`] under construction, the latest of which gives an `X`.
#[must_use]
pub struct StagesBuilder<M, B, X> {
    erased: AnyStages,
    types: PhantomData<fn(&M, &B) -> X>,
}

impl<M: 'static, B: 'static> Stages<M, B> {
    /// Starts with the part of a batch that the first stage takes. `input` also gets the type that the
    /// model computes in.
    pub fn with_input<X: Carry>(
        input: impl Fn(&B, FloatDType) -> X + Send + Sync + 'static,
    ) -> StagesBuilder<M, B, X> {
        let input = move |batch: &dyn Any, dtype| {
            Activations::new(input(batch.downcast_ref().expect("the batch has the task's type"), dtype))
        };
        let erased = AnyStages { input: Box::new(input), stages: Vec::new(), output: type_name::<X>() };
        StagesBuilder { erased, types: PhantomData }
    }

    /// The same stages for a larger model `N`, which holds this one at `path`.
    pub fn within<N: 'static>(self, path: &str, part: fn(&N) -> &M) -> Stages<N, B> {
        let prefixed = |patterns: Vec<String>| patterns.iter().map(|own| format!("{path}.{own}")).collect();
        let wrap = |AnyStage { patterns, shared, forward }| {
            let forward = move |model: &dyn Any, input| {
                forward(part(model.downcast_ref().expect("the model has the task's type")), input)
            };
            AnyStage { patterns: prefixed(patterns), shared: prefixed(shared), forward: Box::new(forward) }
        };
        let stages = self.erased.stages.into_iter().map(wrap).collect();
        Stages { erased: AnyStages { stages, ..self.erased }, types: PhantomData }
    }
}

impl<M: 'static, B: 'static, X: Carry> StagesBuilder<M, B, X> {
    /// Adds a stage, which owns the parameters under the [pattern](crate::optim) `name`. It may read any frozen
    /// weight, and trains only those that it owns or [shares](Self::sharing).
    ///
    /// `forward` may be called again for the backward pass, so it should only compute.
    pub fn stage<Y: Carry>(
        self,
        name: impl Into<String>,
        forward: impl Fn(&M, X) -> Result<Y> + Send + Sync + 'static,
    ) -> StagesBuilder<M, B, Y> {
        let forward = move |model: &dyn Any, input: Activations| {
            let model = model.downcast_ref().expect("the model has the task's type");
            forward(model, input.open().expect("a stage takes what the one before gives"))
                .map(Activations::new)
        };
        let mut erased = AnyStages { output: type_name::<Y>(), ..self.erased };
        erased.stages.push(AnyStage {
            patterns: vec![name.into()],
            shared: Vec::new(),
            forward: Box::new(forward),
        });
        StagesBuilder { erased, types: PhantomData }
    }

    /// Gives the latest stage the parameters under `pattern` too.
    ///
    /// # Panics
    ///
    /// If there is no stage yet.
    pub fn owning(mut self, pattern: impl Into<String>) -> Self {
        self.erased.stages.last_mut().expect("`owning` follows a `stage`").patterns.push(pattern.into());
        self
    }

    /// Lets the latest stage also use the parameters under `pattern`, which another stage owns, as an output
    /// layer uses a tied embedding. Its device copies them in each step, and their gradients add up.
    ///
    /// # Panics
    ///
    /// If there is no stage yet.
    pub fn sharing(mut self, pattern: impl Into<String>) -> Self {
        self.erased.stages.last_mut().expect("`sharing` follows a `stage`").shared.push(pattern.into());
        self
    }

    /// The stages, whose result is an `X`.
    pub fn build(self) -> Stages<M, B> {
        Stages { erased: self.erased, types: PhantomData }
    }
}

type Input = Box<dyn Fn(&dyn Any, FloatDType) -> Activations + Send + Sync>;
type Forward = Box<dyn Fn(&dyn Any, Activations) -> Result<Activations> + Send + Sync>;

/// [`Stages`] without their types.
pub(crate) struct AnyStages {
    input: Input,
    stages: Vec<AnyStage>,
    /// The name of the result's type.
    pub(crate) output: &'static str,
}

struct AnyStage {
    patterns: Vec<String>,
    shared: Vec<String>,
    forward: Forward,
}

impl AnyStages {
    pub(crate) fn len(&self) -> usize {
        self.stages.len()
    }

    pub(crate) fn name(&self, stage: usize) -> &str {
        &self.stages[stage].patterns[0]
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &str> {
        self.stages.iter().flat_map(|stage| stage.patterns.iter().chain(&stage.shared)).map(String::as_str)
    }

    /// The stages whose patterns match `path`.
    pub(super) fn owners(&self, path: &str) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(move |&stage| self.stages[stage].patterns.iter().any(|own| matches(own, path)))
    }

    /// The stages that use `path` without owning it.
    pub(super) fn sharers(&self, path: &str) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(move |&stage| self.stages[stage].shared.iter().any(|it| matches(it, path)))
    }

    pub(crate) fn input(&self, batch: &dyn Any, dtype: FloatDType) -> Result<Activations> {
        guard(|| Ok((self.input)(batch, dtype))).context("taking the first stage's input from the batch")
    }

    pub(crate) fn forward(
        &self,
        stage: usize,
        model: &dyn AnyModule,
        input: Activations,
    ) -> Result<Activations> {
        guard(|| (self.stages[stage].forward)(model, input))
            .with_context(|| format!("in the stage `{}`", self.name(stage)))
    }
}
