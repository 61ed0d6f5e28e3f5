//! Stands between a parameter and its uses, to gather its value and to report its gradient early.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::Arc;

use burn::module::{LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization};
use burn::tensor::{Device, Tensor};

use crate::backends::id_of;
use crate::erased::{Erased, erase, is_tracked, leaf, typed};
use crate::node::{Node, anchor};
use crate::scope::{self, Scope};

/// Where the value of a parameter comes from, if the module has only a placeholder.
pub trait Source: Any + Debug + Send + Sync {
    /// The whole value, in its shape and without autodiff.
    fn read(&self) -> Erased;
}

/// burn calls it at every `Param::val`.
#[derive(Clone, Debug, Default)]
pub struct Intercept {
    /// With none, the parameter has its own value.
    pub source: Option<Arc<dyn Source>>,
    /// burn's reparameterizations do not nest, so this one stands in for the adapter too.
    pub adapter: Option<LoraAdapter>,
}

impl Intercept {
    /// The value without the adapter's update. `stored` is `Param::base`.
    pub fn base<const D: usize>(&self, stored: Tensor<D>) -> Tensor<D> {
        let stored = erase(stored);
        typed(match &self.source {
            Some(source) => gathered(stored, source),
            None => scope::with(|scope| hooked(scope, stored)),
        })
    }
}

/// One node for all uses of a watched leaf, whose step therefore sees their whole gradient.
fn hooked(scope: &mut Scope, stored: Erased) -> Erased {
    let Some(id) = id_of(&stored).filter(|_| is_tracked(&stored)) else { return stored };
    if let Some(hook) = scope.hooks.get(&id) {
        return hook.clone();
    }
    let Some(delivery) = scope.delivery_for(&stored) else { return stored };
    scope.tick += 1;
    let node = Node::new(stored.clone(), move |gradient| {
        if scope::is_in_step() {
            // burn has used this node up, and the step looks for the gradient at the leaf.
            scope::with(|scope| scope.hooks.remove(&id));
            scope::note_conflict();
            delivery(None);
            return Some(gradient());
        }
        delivery(Some(gradient()));
        None
    });
    let hook = Node { tick: scope.tick, ..node }.record(stored.without_autodiff());
    scope.hooks.entry(id).or_insert(hook).clone()
}

fn gathered(placeholder: Erased, source: &Arc<dyn Source>) -> Erased {
    require_unchanged(&placeholder);
    let whole = source.read().to_device(&placeholder.device().without_autodiff());
    let (strategy, is_frozen) = (placeholder.gradient_checkpointing_strategy(), !is_tracked(&placeholder));
    scope::with(|scope| {
        // A recomputed block's graph is short-lived, so it may keep its weights.
        let is_dropped = scope.host.is_some() && scope.recording.is_none() && scope.replaying.is_none();
        // Until something trainable is used, nothing keeps a frozen weight for a backward pass.
        if strategy.is_none() || (is_frozen && !(is_dropped && scope.tick > 0)) {
            return leaf(whole, strategy, false);
        }
        let node = if is_frozen {
            // burn computes only tracked tensors again. So its own layers also find this one's gradient, in vain.
            let node = Node::new(anchor(&placeholder), |gradient| {
                drop(gradient());
                None
            });
            Node { tick: scope.tick, ..node }
        } else {
            Node::new(hooked(scope, placeholder), |gradient| Some(gradient()))
        };
        let whole = Node { source: is_dropped.then(|| source.clone()), ..node }.record(whole);
        let regather = Regather { source: source.clone(), is_frozen };
        scope.gathered.extend(id_of(&whole).filter(|_| is_dropped).map(|id| (id, regather)));
        whole
    })
}

/// A mapper's change to a placeholder would be lost. Only the CPU shows one, since its result takes storage.
fn require_unchanged(placeholder: &Erased) {
    #[cfg(feature = "flex")]
    if let Ok(values) = placeholder.clone().without_autodiff().try_into_primitive::<burn::backend::Flex>() {
        assert!(
            values.bytes().len() == values.dtype().size(),
            "a mapper has changed a sharded weight, of which the module holds only a placeholder; \
             call `materialize` first, which gathers the module's weights"
        );
    }
    #[cfg(not(feature = "flex"))]
    let _ = placeholder;
}

/// How to get a gathered weight again in the backward pass.
#[derive(Clone)]
pub struct Regather {
    /// It gives the same values.
    pub source: Arc<dyn Source>,
    /// Whether it wants no gradient, though it is tracked.
    pub is_frozen: bool,
}

/// There is one if `tensor` is a weight that this forward pass has gathered, and that must not be kept.
pub fn regather<const D: usize>(tensor: &Tensor<D>) -> Option<Regather> {
    scope::with(|scope| {
        let gathered = Some(&scope.gathered).filter(|all| !all.is_empty())?;
        gathered.get(&id_of(&erase(tensor.clone()))?).cloned()
    })
}

thread_local! {
    /// A visitor is not shown a reparameterization, so [`Intercept::visit`] reports here.
    static VISITED: RefCell<Option<Visited>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Visited {
    latest: Option<ParamId>,
    found: Vec<(ParamId, Intercept)>,
}

/// The parameters of `module` that have an intercept, in visiting order.
pub fn intercepts(module: &impl Module) -> Vec<(ParamId, Intercept)> {
    struct NoteIds;

    impl ModuleVisitor for NoteIds {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            VISITED.with_borrow_mut(|visited| visited.iter_mut().for_each(|it| it.latest = Some(param.id)));
        }
    }

    VISITED.set(Some(Visited::default()));
    module.visit(&mut NoteIds);
    VISITED.take().unwrap_or_default().found
}

impl Reparameterization for Intercept {
    /// The adapter's factors keep their paths.
    const NAME: &'static str = LoraAdapter::NAME;

    fn apply<const D: usize>(&self, stored: Tensor<D>) -> Tensor<D> {
        self.adapter.iter().fold(self.base(stored), |base, adapter| adapter.apply(base))
    }
}

impl Module for Intercept {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        VISITED.with_borrow_mut(|visited| {
            if let Some(Visited { latest: Some(id), found }) = visited {
                found.push((*id, self.clone()));
            }
        });
        self.adapter.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        scope::note_conflict();
        Self { adapter: Module::map(self.adapter, mapper), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { adapter: self.adapter.to_device(device), ..self }
    }

    fn fork(self, device: &Device) -> Self {
        Self { adapter: self.adapter.fork(device), ..self }
    }

    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.adapter.collect_devices(devices)
    }

    fn materialize(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        Self { source: self.source.clone(), adapter: self.adapter.valid() }
    }

    fn train(self) -> Self {
        Self { adapter: self.adapter.train(), ..self }
    }
}
