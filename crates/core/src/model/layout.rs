//! The table of a model's float tensors, keyed by path because burn's ids differ between processes.

use std::collections::{BTreeSet, HashMap};

use burn::module::{Flag, Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Tensor};

use crate::pattern::matches;

/// One float tensor of a model: a weight, or a buffer such as a batch-norm statistic.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) paths: Vec<String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    containers: Vec<String>,
    is_trainable: bool,
    is_buffer: bool,
}

impl Parameter {
    /// Its path in the module, such as `layers.0.weight`. A tied weight goes by its first.
    pub fn path(&self) -> &str {
        &self.paths[0]
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// For each part of the path, the type that it is a field or an element of, such as `Linear`.
    pub fn containers(&self) -> &[String] {
        &self.containers
    }

    /// Whether it gets gradients now.
    pub fn is_trainable(&self) -> bool {
        self.is_trainable
    }

    /// Whether it is running state, which forward passes update and optimizers never do.
    pub fn is_buffer(&self) -> bool {
        self.is_buffer
    }

    /// Buffers stay whole under `fsdp`.
    pub(crate) fn is_shardable(&self) -> bool {
        !self.is_buffer && self.elements() > 0
    }
}

#[derive(Default)]
pub(crate) struct Layout {
    /// Each tensor once, tied or not.
    pub(crate) parameters: Vec<Parameter>,
    /// The parameter at each slot.
    pub(super) slots: Vec<usize>,
    pub(super) flags: Vec<TrainingFlag>,
    by_path: HashMap<String, usize>,
}

pub(super) struct TrainingFlag {
    pub(super) path: String,
    pub(super) is_on: bool,
}

impl Layout {
    pub(super) fn of(module: &impl Module) -> Self {
        let mut builder = LayoutBuilder::default();
        module.visit(&mut builder);
        builder.layout
    }

    /// burn shows a buffer as a frozen parameter. It is one that stays frozen in an `unfrozen` copy of the module.
    pub(super) fn with_buffers_marked(mut self, unfrozen: Self) -> Self {
        for (parameter, unfrozen) in self.parameters.iter_mut().zip(unfrozen.parameters) {
            parameter.is_buffer = !unfrozen.is_trainable && parameter.dtype.is_float();
        }
        self
    }

    pub(crate) fn index_of(&self, path: &str) -> Option<usize> {
        self.by_path.get(path).copied()
    }

    /// Whether a device's update kernels take every parameter that could get a gradient.
    pub(crate) fn suits_kernels(&self) -> bool {
        self.parameters.iter().all(|parameter| parameter.dtype != DType::F64 && parameter.elements() > 0)
    }

    pub(crate) fn has_buffers(&self) -> bool {
        self.parameters.iter().any(Parameter::is_buffer)
    }

    /// Each tensor's paths and shape.
    pub(crate) fn outline(&self) -> Vec<(String, &[usize])> {
        self.parameters.iter().map(|parameter| (parameter.paths.join(" = "), parameter.shape())).collect()
    }

    pub(crate) fn frozen_paths(&self) -> Vec<String> {
        let weights = self.parameters.iter().filter(|weight| !weight.is_trainable && !weight.is_buffer);
        let flags = self.flags.iter().filter(|flag| !flag.is_on);
        weights.map(|weight| weight.paths[0].clone()).chain(flags.map(|flag| flag.path.clone())).collect()
    }

    /// What `pattern` freezes, by the names that [`frozen_paths`](Self::frozen_paths) uses.
    pub(crate) fn freezable_under(&self, pattern: &str) -> Vec<String> {
        let is_under =
            |weight: &&Parameter| !weight.is_buffer && weight.paths.iter().any(|path| matches(pattern, path));
        let weights = self.parameters.iter().filter(is_under).map(|weight| &weight.paths[0]);
        let flags = self.flags.iter().map(|flag| &flag.path).filter(|path| matches(pattern, path));
        weights.chain(flags).cloned().collect()
    }

    pub(super) fn freezable_paths(&self) -> impl Iterator<Item = &str> {
        self.by_path.keys().chain(self.flags.iter().map(|flag| &flag.path)).map(String::as_str)
    }

    /// Every path and the modules above it, shallowest first, as suggestions for a pattern.
    pub(crate) fn prefixes(&self) -> Vec<&str> {
        let mut found = BTreeSet::new();
        for path in self.by_path.keys() {
            let ends = path.match_indices('.').map(|(end, _)| end).chain([path.len()]);
            found.extend(ends.enumerate().map(|(depth, end)| (depth, &path[..end])));
        }
        found.into_iter().map(|(_, prefix)| prefix).collect()
    }
}

#[derive(Default)]
struct LayoutBuilder {
    layout: Layout,
    path: Vec<String>,
    containers: Vec<String>,
    by_id: HashMap<ParamId, usize>,
}

impl ModuleVisitor for LayoutBuilder {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.to_owned());
        self.containers.push(container.rsplit(':').next().unwrap_or(container).to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
        self.containers.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Layout { parameters, slots, by_path, .. } = &mut self.layout;
        let index = *self.by_id.entry(param.id).or_insert_with(|| {
            parameters.push(Parameter {
                paths: Vec::new(),
                shape: param.dims().to_vec(),
                dtype: param.dtype(),
                containers: self.containers.clone(),
                is_trainable: param.is_require_grad(),
                is_buffer: false,
            });
            parameters.len() - 1
        });
        let path = self.path.join(".");
        parameters[index].paths.push(path.clone());
        by_path.insert(path, index);
        slots.push(index);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.layout.flags.push(TrainingFlag { path: self.path.join("."), is_on: flag.is_enabled() });
    }
}
