//! A model without its type: a burn module, and a table of its parameters.

mod borrow;
mod constants;
mod erased;
mod flat;
mod intercepts;
mod layout;
mod norms;
mod part;
mod place;
mod replicas;
mod returned;
mod shards;
mod splitter;
mod tensors;
mod working_copies;

use std::any::Any;
use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, OnceLock};

use burn::store::burn_pack;
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, FloatDType, Gradients, Tensor};
use erased::NewValues;
pub(crate) use erased::{AnyModule, Freezable, evaluation_copy_in};
use flat::placeholder;
pub(crate) use flat::{unflatten, with_rank};
use fulmen_autodiff::internal::{Erased, flat, leaf};
pub(crate) use layout::Layout;
pub use layout::Parameter;
use norms::{Calls, Norm};
pub use part::Part;
use place::DeviceOf;
pub(crate) use place::{ParamInfo, detach_to};
use replicas::Resident;
use shards::Shards;
pub(crate) use shards::{Gatherer, Variant};
pub(crate) use splitter::{Selection, Splitter};
pub use tensors::Tensors;
pub(crate) use working_copies::WorkingCopies;

use crate::error::{Result, refuse};
use crate::pattern::matches;
use crate::precision::{recast, widen};
use crate::suggest::suggest;
use crate::weights::Fingerprints;

pub(crate) struct Model {
    /// burn maps a module by value, so this is empty during a map, and after a panic in one.
    module: Option<Box<dyn AnyModule>>,
    layout: Arc<Layout>,
    /// The tensors that are still as `configure_model` built them. Empty if checkpoints hold all weights.
    base: Arc<Fingerprints>,
    /// Counts the changes to the values.
    revision: u64,
    norms: Arc<OnceLock<Vec<Norm>>>,
    /// The layers that [`count_norm_calls`](Self::count_norm_calls) watches.
    counted: Vec<(Norm, Arc<Calls>)>,
    /// There are none in f32.
    working_copies: WorkingCopies,
    /// For each further device of the process, the weights that its replica has there.
    resident: Vec<Resident>,
    shards: Option<Shards>,
    /// With `shards`, the copy that hooks are shown, until the module changes.
    view: Box<OnceCell<Box<dyn AnyModule>>>,
}

impl Model {
    /// Draws the module's lazy parameters in visiting order, and puts it in training mode with its
    /// weights in `dtype`.
    pub(crate) fn new(module: &dyn AnyModule, dtype: FloatDType) -> Self {
        let module = evaluation_copy_in(module, dtype).training_copy();
        Self {
            layout: Arc::new(layout_of(module.as_ref())),
            module: Some(module),
            base: Arc::default(),
            revision: 0,
            norms: Arc::default(),
            counted: Vec::new(),
            working_copies: WorkingCopies::default(),
            resident: Vec::new(),
            shards: None,
            view: Box::default(),
        }
    }

    pub(crate) fn with_base(self, base: Fingerprints) -> Self {
        Self { base: Arc::new(base), ..self }
    }

    pub(crate) fn module(&self) -> &dyn AnyModule {
        self.module.as_deref().expect("the model was lost in an earlier panic")
    }

    pub(crate) fn into_module<M: 'static>(mut self) -> M {
        let module: Box<dyn Any> = self.take();
        *module.downcast().expect("the model keeps the task's type")
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    fn take(&mut self) -> Box<dyn AnyModule> {
        self.view.take();
        self.module.take().expect("the model was lost in an earlier panic")
    }

    fn with(&self, module: Box<dyn AnyModule>) -> Self {
        Self {
            module: Some(module),
            layout: self.layout.clone(),
            base: self.base.clone(),
            revision: self.revision,
            norms: self.norms.clone(),
            counted: Vec::new(),
            working_copies: WorkingCopies::default(),
            resident: Vec::new(),
            shards: self.shards.clone(),
            view: Box::default(),
        }
    }

    /// A copy in evaluation mode, with up-to-date buffers of its own.
    pub(crate) fn for_evaluation(&self) -> Self {
        self.with(self.module().evaluation_copy())
    }

    /// The same, computing in `dtype`.
    pub(crate) fn for_evaluation_in(&self, dtype: FloatDType) -> Self {
        self.with(
            self.module().evaluation_copy().converted(&|slot, tensor| self.in_type(slot, tensor, dtype)),
        )
    }

    /// The `tensor` in a slot, as a step in `dtype` sees it.
    fn in_type(&self, slot: usize, tensor: Erased, dtype: FloatDType) -> Erased {
        let index = self.layout.slots[slot];
        if self.is_sharded(index) && tensor.dtype() != dtype.into() {
            let shape = &self.layout.parameters[index].shape;
            return Tensor::from_bridge(placeholder(shape, &tensor.device(), dtype.into()));
        }
        let copy = self.working_copies.get(index, slot).map(|copy| Tensor::from_bridge(copy.clone()));
        copy.filter(|copy| copy.dtype() == dtype.into()).unwrap_or_else(|| recast(tensor, dtype))
    }

    /// Puts a copy in training mode, with leaves of its own of which only the `owned` get gradients. Its
    /// tensors stay where they are, and share their storage.
    ///
    /// burn's `train` would not do: it forgets the autodiff `device`'s way of checkpointing activations.
    pub(crate) fn with_leaves(mut self, device: &Device, owned: impl Fn(usize) -> bool) -> Self {
        let module = self.take();
        self.training_on(module, device, owned, |_, tensor| tensor)
    }

    /// [`for_evaluation_in`](Self::for_evaluation_in) and [`with_leaves`](Self::with_leaves) in one pass.
    pub(crate) fn for_training_in(
        &self,
        dtype: FloatDType,
        device: &Device,
        owned: impl Fn(usize) -> bool,
    ) -> Self {
        let copy = self.module().evaluation_copy();
        self.training_on(copy, device, owned, |slot, tensor| self.in_type(slot, tensor, dtype))
    }

    fn training_on(
        &self,
        module: Box<dyn AnyModule>,
        device: &Device,
        owned: impl Fn(usize) -> bool,
        convert: impl Fn(usize, Erased) -> Erased,
    ) -> Self {
        let Layout { parameters, slots, flags, .. } = self.layout.as_ref();
        let checkpointing = device.gradient_checkpointing_strategy().expect("the device has autodiff");
        let module = module.converted(&|slot, tensor| {
            let gets_gradient = parameters[slots[slot]].is_trainable() && owned(slots[slot]);
            leaf(convert(slot, tensor), Some(checkpointing), gets_gradient)
        });
        self.with(module.with_trainable(&|part| match part {
            Freezable::Flag(index) => Some(flags[index].is_on),
            Freezable::Tensor(_) => None,
        }))
    }

    pub(crate) fn on(mut self, device: &Device) -> Self {
        self.working_copies = WorkingCopies::default();
        self.module = Some(self.take().moved_to(device));
        self
    }

    pub(crate) fn place(&mut self, device_of: DeviceOf<'_>) {
        self.working_copies = WorkingCopies::default();
        self.flush_buffers();
        self.module = Some(self.take().place(device_of));
    }

    /// A view for one `device` of a pipeline, which copies a `foreign` weight there if it is used.
    pub(crate) fn borrowing(mut self, device: &Device, foreign: impl Fn(&Parameter) -> bool) -> Self {
        let module = self.take();
        let Layout { parameters, slots, .. } = self.layout.as_ref();
        let is_borrowed =
            |slot: usize| !parameters[slots[slot]].is_buffer() && foreign(&parameters[slots[slot]]);
        self.with(module.borrowing(device, &is_borrowed))
    }

    /// A view that shares this model's leaves and buffers.
    pub(crate) fn shared(&self) -> Self {
        self.with(self.module().shared_copy())
    }

    /// Applies pending batch-norm updates. burn keeps one for each thread, and would average two.
    fn flush_buffers(&self) {
        if self.layout.has_buffers() {
            drop(self.module().evaluation_copy());
        }
    }

    /// A view that shares this model's buffers, in which only the `owned` parameters get gradients.
    pub(crate) fn restricted_to(&self, owned: impl Fn(usize) -> bool) -> Self {
        let copy = self.module().shared_copy();
        if (0..self.layout.parameters.len()).all(&owned) {
            return self.with(copy);
        }
        self.with(copy.with_trainable(&|part| match part {
            Freezable::Tensor(slot) if !owned(self.layout.slots[slot]) => Some(false),
            _ => None,
        }))
    }

    /// Takes another model's weights and frozen parts, if it has the same parameters.
    pub(crate) fn replace(&mut self, other: Self) -> Result<()> {
        let is_same_type = (other.module() as &dyn Any).type_id() == (self.module() as &dyn Any).type_id();
        if !is_same_type || other.layout.outline() != self.layout.outline() {
            refuse!(
                "the new model has other parameters than the one in training; keep its type, paths and shapes"
            );
        }
        *self = Self { revision: self.revision + 1, ..other };
        Ok(())
    }

    /// Removes this model's gradients from `found`. A tied weight gets the sum of its uses.
    pub(crate) fn take_gradients(&self, found: &mut Gradients, into: &mut Tensors) {
        let mut gradients = Vec::new();
        self.module()
            .take_gradients(found, &mut |slot, gradient| gradients.push((self.layout.slots[slot], gradient)));
        into.add_each(gradients);
    }

    /// The current values of the `wanted` parameters and buffers, or this rank's shards of them.
    pub(crate) fn tensors(&self, wanted: impl Fn(&Parameter) -> bool) -> Tensors {
        self.tensors_at(|index| wanted(&self.layout.parameters[index]))
    }

    pub(crate) fn tensors_at(&self, wanted: impl Fn(usize) -> bool) -> Tensors {
        let mut tensors = Tensors::empty(self.layout.clone());
        tensors.part = self.part();
        self.read_each(wanted, |index, tensor| tensors.values[index] = Some(tensor));
        tensors
    }

    /// Gives `take` one tensor at a time, so that a 16-bit model is never held whole in f32.
    pub(crate) fn read_each(&self, wanted: impl Fn(usize) -> bool, mut take: impl FnMut(usize, Tensor<1>)) {
        for (index, shard) in self.shards.iter().flat_map(|shards| shards.values.iter().enumerate()) {
            shard.iter().filter(|_| wanted(index)).for_each(|shard| take(index, widen(shard.clone())));
        }
        // Visiting sees batch-norm statistics one update late, until a copy brings them up to date.
        self.module().evaluation_copy().read_stored(&mut |slot, read| {
            let index = self.layout.slots[slot];
            if wanted(index) && !self.is_sharded(index) {
                take(index, widen(flat(Tensor::from_bridge(read()))));
            }
        });
    }

    pub(crate) fn set_tensors(&mut self, tensors: &Tensors) {
        // Otherwise a pending batch-norm update would overwrite the new statistics.
        self.flush_buffers();
        let (part, tensors) = (self.part(), &*tensors.in_part(self.part()));
        let (layout, unchanged) = (self.layout.clone(), self.omitted_and_equal_to(tensors));
        let wanted = |index: usize| tensors.has(index) && !unchanged.contains(&index);
        self.rewrite(&wanted, &mut |index, old| {
            let old = Tensor::<1>::from_bridge(old);
            let new = tensors.at(index).cloned().expect("only present values are wanted");
            unflatten(
                new.to_device(&old.device()).cast(old.dtype()),
                &Self::stored_shape(part, &layout.parameters[index]),
            )
        });
    }

    /// The weights that checkpoints omit and that `tensors` leaves unchanged. They can still be omitted.
    fn omitted_and_equal_to(&self, tensors: &Tensors) -> BTreeSet<usize> {
        let is_omitted = |&index: &usize| self.omits(&self.layout.parameters[index].paths[0]);
        let mut omitted: BTreeSet<usize> = tensors.indices().filter(is_omitted).collect();
        if !omitted.is_empty() {
            let current = self.tensors_at(|index| omitted.contains(&index));
            omitted.retain(|&index| {
                let pair = current.values[index].clone().zip(tensors.at(index).cloned());
                pair.is_some_and(|(old, new)| {
                    new.to_device(&old.device()).cast(old.dtype()).equal(old).all().into_scalar::<bool>()
                })
            });
        }
        omitted
    }

    /// Drops the model's handles to the `wanted` parameters, so that another holder can write to their storage with
    /// no copy. They are NaN until they are set again.
    pub(crate) fn release(&mut self, wanted: &dyn Fn(usize) -> bool) {
        let layout = self.layout.clone();
        self.rewrite(wanted, &mut |index, old| {
            let old = Tensor::<1>::from_bridge(old);
            placeholder(&layout.parameters[index].shape, &old.device(), old.dtype())
        });
    }

    /// Replaces each `wanted` parameter by `change` of its value or its shard: once, however many layers share it.
    pub(crate) fn rewrite(
        &mut self,
        wanted: &dyn Fn(usize) -> bool,
        change: &mut dyn FnMut(usize, BridgeTensor) -> BridgeTensor,
    ) {
        self.rewrite_with(wanted, NewValues::Lasting, change);
    }

    fn rewrite_with(
        &mut self,
        wanted: &dyn Fn(usize) -> bool,
        values: NewValues,
        change: &mut dyn FnMut(usize, BridgeTensor) -> BridgeTensor,
    ) {
        self.revision += 1;
        let module = self.take();
        let Layout { slots, parameters, .. } = self.layout.as_ref();
        let mut change = |index: usize, old| {
            for path in &parameters[index].paths {
                if self.base.contains_key(path) {
                    Arc::make_mut(&mut self.base).remove(path);
                }
            }
            self.resident
                .iter_mut()
                .map(|resident| &mut resident.copies)
                .chain([&mut self.working_copies])
                .for_each(|copies| copies.set(index, None));
            change(index, old)
        };
        let shards = self.shards.iter_mut().flat_map(|shards| shards.values.iter_mut().enumerate());
        for (index, shard) in shards.filter(|(index, _)| wanted(*index)) {
            *shard = shard.take().map(|old| Tensor::from_bridge(change(index, old.into_bridge())));
        }
        let is_whole = |index: usize| self.shards.is_none() || !parameters[index].is_shardable();
        let mut tied: Vec<(usize, BridgeTensor)> = Vec::new();
        self.module = Some(module.rewritten(
            &|slot| wanted(slots[slot]) && is_whole(slots[slot]),
            values,
            &mut |slot, old| {
                let index = slots[slot];
                if let Some((_, new)) = tied.iter().find(|(other, _)| *other == index) {
                    return new.clone();
                }
                let new = change(index, old);
                if parameters[index].paths.len() > 1 {
                    tied.push((index, new.clone()));
                }
                new
            },
        ));
    }

    /// Like [`rewrite`](Self::rewrite), with one call for all. The model keeps no handle to the values meanwhile.
    pub(crate) fn rewrite_together(
        &mut self,
        wanted: &dyn Fn(usize) -> bool,
        change: impl FnOnce(Vec<(usize, Erased)>) -> Vec<Erased>,
    ) {
        let (mut old, mut stand_in) = (Vec::new(), None);
        self.rewrite_with(wanted, NewValues::StandIns, &mut |index, value| {
            let (_, value): &(_, Erased) = old.push_mut((index, Tensor::from_bridge(value)));
            stand_in.get_or_insert_with(|| Tensor::<1>::empty([1], &value.device())).clone().into_bridge()
        });
        // After a panic the model must be lost, and not hold stand-ins.
        let (module, shards) = (self.take(), self.shards.take());
        let mut new = change(old).into_iter();
        (self.module, self.shards) = (Some(module), shards);
        self.rewrite(wanted, &mut |_, _| new.next().expect("each value has a new one").into_bridge());
    }

    /// Freezes or unfreezes the parameters, and the dropout and batch-norm layers, under `pattern`.
    pub(crate) fn set_trainable(&mut self, pattern: &str, trainable: bool) -> Result<()> {
        if !self.layout.freezable_paths().any(|path| matches(pattern, path)) {
            refuse!("`{pattern}` matches nothing in the model; {}", suggest(pattern, self.layout.prefixes()));
        }
        self.set_trainable_by(|paths| paths.iter().any(|path| matches(pattern, path)).then_some(trainable));
        Ok(())
    }

    pub(crate) fn require_freezable(&self, paths: &[String]) -> Result<()> {
        let known: BTreeSet<_> = self.layout.freezable_paths().collect();
        match paths.iter().find(|path| !known.contains(path.as_str())) {
            Some(path) => refuse!("the model has no `{path}` to freeze; {}", suggest(path, known)),
            None => Ok(()),
        }
    }

    /// Freezes exactly the given paths.
    pub(crate) fn set_frozen(&mut self, frozen: &[String]) {
        let frozen: HashSet<_> = frozen.iter().collect();
        self.set_trainable_by(|paths| Some(!frozen.contains(&paths[0])));
    }

    fn set_trainable_by(&mut self, setting: impl Fn(&[String]) -> Option<bool>) {
        let module = self.take().with_trainable(&|part| match part {
            Freezable::Tensor(slot) => setting(&self.layout.parameters[self.layout.slots[slot]].paths),
            Freezable::Flag(index) => setting(std::slice::from_ref(&self.layout.flags[index].path)),
        });
        self.layout = Arc::new(layout_of(module.as_ref()));
        self.module = Some(module);
    }

    /// Handles to every tensor that is not sharded, under burn-store's names. Nothing is read until they are written.
    pub(crate) fn saved_tensors(&self) -> Vec<burn_pack::Tensor> {
        let mut tensors = self.module().evaluation_copy().saved_tensors();
        tensors
            .retain(|tensor| !self.layout.index_of(&tensor.name).is_some_and(|index| self.is_sharded(index)));
        tensors
    }

    pub(crate) fn base(&self) -> Arc<Fingerprints> {
        self.base.clone()
    }

    /// Notes that the tensors at `paths` are no longer as `configure_model` built them.
    pub(crate) fn remove_from_base(&mut self, paths: Vec<String>) {
        paths.iter().for_each(|path| drop(Arc::make_mut(&mut self.base).remove(path)));
    }

    /// The fingerprints of the frozen weights that are still the base's, which checkpoints leave out.
    pub(crate) fn omitted(&self) -> Fingerprints {
        let omitted = self.base.iter().filter(|(path, _)| self.omits(path));
        omitted.map(|(path, fingerprint)| (path.clone(), fingerprint.clone())).collect()
    }

    pub(crate) fn omits(&self, path: &str) -> bool {
        let parameter = || self.layout.index_of(path).map(|index| &self.layout.parameters[index]);
        self.base.contains_key(path) && parameter().is_some_and(|it| !it.is_trainable() && !it.is_buffer())
    }
}

/// The layout of a module that is in training mode.
fn layout_of(module: &dyn AnyModule) -> Layout {
    module.layout().with_buffers_marked(module.training_copy().with_trainable(&|_| Some(true)).layout())
}
