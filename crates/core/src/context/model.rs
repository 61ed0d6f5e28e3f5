//! What a hook may do with the model and its weights.

use std::any::Any;

use burn::module::Module;
use burn::tensor::Tensor;

use super::Context;
use crate::error::{Result, raise};
use crate::model::Model;
use crate::{Parameter, Tensors};

/// The model.
impl Context {
    /// The model in training mode, if `M` is the task's model type.
    ///
    /// Under `fsdp` it gathers a weight when that is first read, and keeps it whole until the weights next change.
    /// One rank may do so alone. [`sharded_model`](Self::sharded_model) needs less memory.
    pub fn model<M: Module + 'static>(&self) -> Option<&M> {
        (self.engine.model.view() as &dyn Any).downcast_ref()
    }

    /// A copy of the model as evaluation sees it, if `M` is the task's model type. Under `fsdp` that gathers the
    /// whole model on this rank.
    pub fn evaluation_model<M: Module + 'static>(&self) -> Option<M> {
        self.model::<M>().map(|_| {
            let mut model = self.model_to_evaluate();
            model.unshard().unwrap_or_else(|error| raise(error));
            model.for_evaluation_in(self.options.precision.compute_dtype()).into_module()
        })
    }

    /// The same in the type that the weights are kept in, and never whole: under `fsdp` it gathers a weight at
    /// each use, until the weights next change. It suits forward passes and [`Export`](crate::checkpoint::Export),
    /// also on one rank alone. A visitor, and so burn's own ways to save, would see NaN.
    pub fn sharded_model<M: Module + 'static>(&self) -> Option<M> {
        self.model::<M>().map(|_| self.model_to_evaluate().gathering().into_module())
    }

    /// Goes on with another model of the same type, paths and shapes. Optimizer state is kept.
    pub fn replace_model<M: Module + 'static>(&mut self, model: M) -> Result<()> {
        let module = self.engine.whole_module(Box::new(model));
        let new = self.seeded(|| self.engine.model_from(module))?;
        let Self { engine, overrides, current_hook, .. } = self;
        engine.change_weights(|engine| {
            overrides.change_frozen(&mut engine.model, current_hook, None, |it| it.replace(new))
        })?
    }

    /// The model's weights and buffers, each once.
    pub fn parameters(&self) -> &[Parameter] {
        &self.engine.model.layout().parameters
    }

    /// The current value of every weight and buffer. Under `fsdp` that gathers the whole model on this rank.
    pub fn weights(&self) -> Tensors {
        self.engine.model.whole_tensors().unwrap_or_else(|error| raise(error))
    }

    /// The same as this rank holds them, which under `fsdp` is its [range](Tensors::range) of each weight. Every
    /// method that takes `Tensors` takes these too.
    pub fn weight_shards(&self) -> Tensors {
        self.engine.model.tensors(|parameter| parameter.dtype.is_float())
    }

    /// Joins the ranks' shards of weights or gradients, on every rank. A collective, unless they are whole already.
    pub fn gather(&self, tensors: &Tensors) -> Result<Tensors> {
        self.engine.gather(tensors)
    }

    /// The Euclidean norm of all of `tensors` together, summed in a fixed order, unless there are none.
    /// For shards it is a collective.
    pub fn norm(&self, tensors: &Tensors) -> Result<Option<Tensor<1>>> {
        self.engine.norm(tensors)
    }

    /// Sets the model's weights and buffers.
    pub fn set_weights(&mut self, weights: &Tensors) {
        self.engine
            .change_weights(|engine| engine.model.set_tensors(weights))
            .unwrap_or_else(|error| raise(error));
    }

    /// Makes evaluation use `weights`, such as an average, and `None` the model's own. Set it by
    /// `on_evaluation_start`. It is not saved.
    pub fn evaluate_with(&mut self, weights: Option<Tensors>) {
        self.evaluation_weights = self.engine.evaluate_with(weights).unwrap_or_else(|error| raise(error));
    }

    /// Freezes the weights, dropout and batch norm under a [pattern](crate::optim). This is saved, and
    /// holds for as long as the run has this callback.
    pub fn freeze(&mut self, pattern: &str) -> Result<()> {
        self.override_frozen(Some(pattern), |model| model.set_trainable(pattern, false))
    }

    /// Undoes [`freeze`](Self::freeze), or burn's, under a pattern.
    pub fn unfreeze(&mut self, pattern: &str) -> Result<()> {
        self.override_frozen(Some(pattern), |model| model.set_trainable(pattern, true))
    }

    /// The paths of the frozen weights, and of the training flags of frozen dropout and batch-norm layers.
    pub fn frozen(&self) -> Vec<String> {
        self.engine.model.layout().frozen_paths()
    }

    /// Freezes exactly these paths, as [`frozen`](Self::frozen) gives them, and unfreezes the rest.
    pub fn set_frozen(&mut self, paths: &[String]) -> Result<()> {
        self.engine.model.require_freezable(paths)?;
        self.override_frozen(None, |model| {
            model.set_frozen(paths);
            Ok(())
        })
    }

    fn override_frozen(
        &mut self,
        pattern: Option<&str>,
        change: impl FnOnce(&mut Model) -> Result<()>,
    ) -> Result<()> {
        self.overrides.change_frozen(&mut self.engine.model, &self.current_hook, pattern, change)
    }

    pub(crate) fn model_to_evaluate(&self) -> Model {
        let mut model = self.engine.model.for_evaluation();
        if let Some(weights) = &self.evaluation_weights {
            model.set_tensors(weights);
            model.mark_for_evaluation();
        }
        model
    }
}
