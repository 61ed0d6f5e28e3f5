//! What this thread's forward pass has recorded, and the trainer that runs it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::vec;

use burn::backend::autodiff::NodeId;
use burn::tensor::{Gradients, Tensor};

use crate::backends::id_of;
use crate::erased::Erased;
use crate::gather::Exchange;
use crate::intercept::Regather;
use crate::node::link;

/// The trainer, as one micro-batch's forward pass sees it.
pub trait Host: Send + Sync {
    /// The option `activation_checkpointing`.
    fn recomputes_blocks(&self) -> bool;

    /// The option `sync_batchnorm`, if there are several devices.
    fn synchronizes_batch_norm(&self) -> bool;

    /// Gives the generator the micro-batch's next seed.
    fn reseed(&self) -> Replay;

    /// The seeds of the next `count` calls of [`reseed`](Self::reseed), for work that applies them itself.
    fn take_seeds(&self, count: usize) -> Vec<u64>;

    /// Whether this pass is being recorded for `ops::jit`, and does not run.
    fn is_tracing(&self) -> bool {
        false
    }

    /// Joins every device's `rows`, which have no autodiff, along the first axis.
    fn exchange(&self, rows: Erased, is_tracked: bool) -> anyhow::Result<Exchange>;

    /// Announces a part of the gradient of the watched leaf with this index.
    fn expect_gradient(&self, leaf: usize) -> Delivery;

    /// The step does something whose result an intercept may change. burn keeps the intercept in place of any
    /// reparameterization that a mapper gives, and `val` is no leaf, so it has no gradient of its own.
    fn note_conflict(&self);
}

/// Runs work with the generator as it was after a [`Host::reseed`].
pub type Replay = Box<dyn FnOnce(&mut dyn FnMut()) + Send>;

/// Takes a part of a gradient during the backward pass, or hears that there is none.
pub type Delivery = Box<dyn FnOnce(Option<Erased>) + Send>;

#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) host: Option<Arc<dyn Host>>,
    /// The leaves whose gradients go to the host, with their indices.
    watched: HashMap<NodeId, usize>,
    /// The node that all uses of a leaf go through.
    pub(crate) hooks: HashMap<NodeId, Erased>,
    pub(crate) gathered: HashMap<NodeId, Regather>,
    /// It is above 0 once something trainable has been used.
    pub(crate) tick: usize,
    /// In the first run of a recomputed block, its exchanges so far.
    pub(crate) recording: Option<Vec<Exchange>>,
    /// In the second run, those still to come.
    pub(crate) replaying: Option<vec::IntoIter<Exchange>>,
    /// While one of this crate's own mappers runs.
    pub(crate) is_mapping: bool,
    pub(crate) tape: Tape,
}

thread_local! {
    static CURRENT: RefCell<Scope> = RefCell::default();
}

pub(crate) fn with<T>(work: impl FnOnce(&mut Scope) -> T) -> T {
    CURRENT.with_borrow_mut(work)
}

/// The trainer, during a step.
pub fn host() -> Option<Arc<dyn Host>> {
    with(|scope| scope.host.clone())
}

/// Whether a backward pass that runs now is the step's own, whose gradients are not for the update.
pub(crate) fn is_in_step() -> bool {
    with(|scope| scope.host.is_some())
}

pub(crate) fn note_conflict() {
    with(|scope| scope.host.iter().filter(|_| !scope.is_mapping).for_each(|host| host.note_conflict()));
}

/// Runs a mapper that gives no reparameterization.
pub(crate) fn mapping<T>(map: impl FnOnce() -> T) -> T {
    with(|scope| scope.is_mapping = true);
    let mapped = map();
    with(|scope| scope.is_mapping = false);
    mapped
}

impl Scope {
    pub(crate) fn delivery_for(&self, leaf: &Erased) -> Option<Delivery> {
        let host = self.host.as_ref().filter(|_| !self.watched.is_empty())?;
        Some(host.expect_gradient(*self.watched.get(&id_of(leaf)?)?))
    }

    /// Makes this the thread's scope during `work`.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> (T, Tape) {
        struct Restore(Scope);

        impl Drop for Restore {
            fn drop(&mut self) {
                with(|current| std::mem::swap(current, &mut self.0));
            }
        }

        let _outer = Restore(CURRENT.replace(self));
        (work(), with(|scope| std::mem::take(&mut scope.tape)))
    }
}

/// Runs a forward pass for `host`, which gets the gradient of each `watched` leaf as soon as it is complete.
pub fn in_scope<T>(
    host: Arc<dyn Host>,
    watched: impl IntoIterator<Item = Erased>,
    forward: impl FnOnce() -> T,
) -> (T, Tape) {
    let watched =
        watched.into_iter().enumerate().filter_map(|(index, leaf)| Some((id_of(&leaf)?, index))).collect();
    Scope { host: Some(host), watched, ..Scope::default() }.run(forward)
}

/// What a forward pass leaves for its backward pass, besides the loss.
#[derive(Default)]
pub struct Tape {
    /// A link that leads through every gather, last first. Other devices' losses depend on this one's rows, so the
    /// backward pass must get there even if this device's loss does not.
    pub(crate) gathers: Option<Erased>,
    /// The calls of batch norm that took the statistics of all devices.
    pub synchronized_norms: usize,
}

impl Tape {
    /// There are no gradients if there is no loss and nothing was gathered.
    pub fn backward(self, loss: Option<Tensor<1>>) -> Option<Gradients> {
        let root = match (self.gathers, loss) {
            (Some(gathers), Some(loss)) => {
                let one = loss.clone().without_autodiff().ones_like();
                link(Some(gathers), loss, || Some(one))
            }
            (gathers, loss) => gathers.or(loss)?,
        };
        Some(root.backward())
    }
}
