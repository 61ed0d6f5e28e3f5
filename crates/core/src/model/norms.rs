//! Finds a model's batch-norm layers, and counts their calls.
//!
//! burn shows a visitor only tensors. So the momentum comes from the module's `Debug` text, and the calls
//! are counted by a reparameterization of the bias, which a forward pass reads once. Other code may read it
//! too, so the count is checked: the variance starts without autodiff, and an update gives it some.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use burn::module::{
    Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization, Reparameterizer,
};
use burn::tensor::{Device, Tensor};
use fulmen_autodiff::internal::Intercept;

use super::intercepts::SourceOf;
use super::{Model, Tensors};

/// One of burn's `BatchNorm` layers.
#[derive(Clone)]
pub(crate) struct Norm {
    /// What the paths of its fields begin with.
    prefix: String,
    pub(crate) momentum: f64,
}

impl Norm {
    fn path_of(&self, field: &str) -> String {
        format!("{}{field}", self.prefix)
    }

    pub(crate) fn statistics(&self) -> [String; 2] {
        ["running_mean", "running_var"].map(|field| self.path_of(field))
    }
}

impl Model {
    /// Starts to count the calls of the batch-norm layers that are not frozen. Only for a replica.
    pub(crate) fn count_norm_calls(&mut self) {
        let is_training = |norm: &&Norm| {
            let path = norm.path_of("training");
            self.layout.flags.iter().any(|flag| flag.is_on && flag.path == path)
        };
        let norms = self.norms.get_or_init(|| self.module().norms()).iter().filter(is_training);
        self.counted = norms.map(|norm| (norm.clone(), Arc::default())).collect();
        let biases = self.counted.iter().map(|(norm, calls)| (norm.path_of("beta"), calls.clone())).collect();
        self.module = Some(self.take().counting(biases, &|path, dtype| self.source(path, dtype?)));
    }

    pub(crate) fn norm_calls(&self) -> impl Iterator<Item = (&Norm, &Calls)> {
        self.counted.iter().map(|(norm, calls)| (norm, calls.as_ref()))
    }

    /// Sets the buffers for another forward pass, which is counted from 0.
    pub(crate) fn reset_buffers(&mut self, buffers: &Tensors) {
        self.set_tensors(buffers);
        self.counted.iter().for_each(|(_, calls)| calls.reset());
        if !self.counted.is_empty() {
            self.module = Some(self.take().with_plain_variances());
        }
    }

    /// Whether, since the buffers were reset, the counted layers have been used only to update them.
    pub(crate) fn has_only_updated_norms(&self) -> bool {
        if self.counted.is_empty() {
            return true;
        }
        // A layer's last update is pending until the buffers are flushed. So one that shows before that is its second.
        let twice = self.module().updated_variances();
        self.flush_buffers();
        let once = self.module().updated_variances();
        self.counted.iter().all(|(norm, calls)| match calls.updates() {
            _ if calls.has_evaluated() => false,
            0 => true,
            1 => once.contains(&norm.prefix),
            _ => twice.contains(&norm.prefix),
        })
    }
}

/// The layers whose calls can be counted.
pub(super) fn find(module: &impl Module) -> Vec<Norm> {
    let mut search = Search::default();
    module.visit(&mut search);
    let text = if search.variances.is_empty() { String::new() } else { format!("{module:?}") };
    let momentum = |id: ParamId| {
        let (_, rest) = text.split_once(&format!("running_var: RunningState {{ id: {id:?}"))?;
        rest.split_once("momentum: ")?.1.split_once(',')?.0.parse().ok()
    };
    let describe = |(prefix, id): (String, ParamId)| {
        let momentum = momentum(id).filter(|_| !search.reparameterized.contains(&format!("{prefix}beta")));
        if momentum.is_none() {
            tracing::warn!(
                "`{prefix}running_var` and its mean are updated in 16 bits, which rounds small changes away; \
                 derive `Debug` for the modules around the layer, and leave its `beta` a plain parameter"
            );
        }
        Some(Norm { momentum: momentum?, prefix })
    };
    search.variances.into_iter().filter_map(describe).collect()
}

#[derive(Default)]
struct Search {
    path: Vec<String>,
    is_at_variance: bool,
    variances: Vec<(String, ParamId)>,
    updated: BTreeSet<String>,
    reparameterized: BTreeSet<String>,
}

impl ModuleVisitor for Search {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == "Reparameterization" {
            self.reparameterized.insert(self.path.join("."));
        }
        self.is_at_variance = is_variance(name, container);
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.is_at_variance = false;
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let (true, Some((_, layer))) = (self.is_at_variance, self.path.split_last()) {
            let prefix: String = layer.iter().map(|name| format!("{name}.")).collect();
            self.updated.extend(param.val().is_autodiff().then(|| prefix.clone()));
            self.variances.push((prefix, param.id));
        }
    }
}

/// The prefixes of the layers whose variance has autodiff, not counting an update that is pending.
pub(super) fn updated_variances(module: &impl Module) -> BTreeSet<String> {
    let mut search = Search::default();
    module.visit(&mut search);
    search.updated
}

/// Takes the autodiff off every layer's variance.
pub(super) fn with_plain_variances<M: Module>(module: M) -> M {
    module.map(&mut PlainVariances { is_at_variance: false })
}

fn is_variance(name: &str, container: &str) -> bool {
    (container, name) == ("Struct:BatchNorm", "running_var")
}

struct PlainVariances {
    is_at_variance: bool,
}

impl ModuleMapper for PlainVariances {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_at_variance = is_variance(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.is_at_variance { param.map(Tensor::without_autodiff) } else { param }
    }
}

/// How one layer has been used.
#[derive(Debug, Default)]
pub(crate) struct Calls {
    updates: AtomicI32,
    has_evaluated: AtomicBool,
}

impl Calls {
    /// The forward passes that have updated its statistics.
    pub(crate) fn updates(&self) -> i32 {
        self.updates.load(Ordering::Relaxed)
    }

    /// Whether a copy that is frozen or in evaluation mode has normalized with them.
    fn has_evaluated(&self) -> bool {
        self.has_evaluated.load(Ordering::Relaxed)
    }

    fn reset(&self) {
        self.updates.store(0, Ordering::Relaxed);
        self.has_evaluated.store(false, Ordering::Relaxed);
    }
}

/// Attaches a counter to the parameter at each of these paths.
pub(super) struct Counters<'a> {
    pub(super) calls: BTreeMap<String, Arc<Calls>>,
    pub(super) source_of: SourceOf<'a>,
}

impl Reparameterizer for Counters<'_> {
    type Reparam = Counter;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Counter>) {
        let counter = self.calls.remove(path).map(|calls| {
            let inner = Intercept { source: (self.source_of)(path, Some(param.dtype())), adapter: None };
            Counter { calls, inner, is_frozen: false, is_copy: false }
        });
        (param, counter)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Counter {
    calls: Arc<Calls>,
    /// The counter takes its place, since reparameterizations do not nest.
    inner: Intercept,
    is_frozen: bool,
    /// Whether this is in a copy made by `valid`, which gives a layer statistics of its own.
    is_copy: bool,
}

impl Counter {
    /// Whether a mapper is entering a counter, whose flag does not belong to the model.
    pub(super) fn is_entered(name: &str, container: &str) -> bool {
        (container, name) == ("Reparameterization", Self::NAME)
    }
}

impl Reparameterization for Counter {
    const NAME: &'static str = "calls";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        if !base.is_autodiff() || self.is_frozen {
            self.calls.has_evaluated.store(true, Ordering::Relaxed);
        } else if !self.is_copy {
            self.calls.updates.fetch_add(1, Ordering::Relaxed);
        }
        self.inner.base(base)
    }
}

impl Module for Counter {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.inner.visit(visitor);
    }

    /// `freeze` is the only mapper that turns a flag off, so that shows that the layer was frozen.
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self { is_frozen: !mapper.map_flag(Param::from_bool(!self.is_frozen)).is_enabled(), ..self }
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        devices
    }

    fn materialize(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        Self { is_copy: true, ..self.clone() }
    }

    fn train(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use burn::nn::BatchNormConfig;
    use burn::tensor::Device;

    #[test]
    fn burn_tells_each_layers_momentum() {
        let layers = [0.25, 1e-7].map(|it| BatchNormConfig::new(2).with_momentum(it).init(&Device::flex()));
        let found: Vec<_> =
            super::find(&layers).into_iter().map(|norm| (norm.prefix, norm.momentum)).collect();
        assert_eq!(found, [("0.".to_owned(), 0.25), ("1.".to_owned(), 1e-7)]);
    }
}
