//! Every tensor that burn has a handle to, or that a tape will read.

use anyhow::{Result, bail};
use burn::tensor::TensorData;
use burn_ir::{TensorId, TensorIr, TensorStatus};

use crate::{Executor, HashMap};

pub(crate) struct Store<E: Executor> {
    slots: HashMap<TensorId, Slot<E::Buffer>>,
}

struct Slot<B> {
    value: Value<B>,
    /// How often the tapes read it.
    readers: usize,
    has_handle: bool,
}

#[derive(Clone)]
pub(crate) enum Value<B> {
    /// A tape will compute it.
    Pending,
    /// It is uploaded when a graph first reads it.
    Host(TensorData),
    Device(B),
    /// Why it could not be computed. Whatever reads it fails for the same reason.
    Failed(String),
}

impl<B> Slot<B> {
    fn is_wanted(&self) -> bool {
        self.has_handle || self.readers > 0
    }
}

impl<E: Executor> Store<E> {
    pub(crate) fn new() -> Self {
        Self { slots: HashMap::default() }
    }

    pub(crate) fn create(&mut self, id: TensorId, value: Value<E::Buffer>) {
        self.slots.insert(id, Slot { value, readers: 0, has_handle: true });
    }

    fn change(&mut self, id: TensorId, change: impl FnOnce(&mut Slot<E::Buffer>)) {
        self.slots.get_mut(&id).map(change);
    }

    pub(crate) fn set(&mut self, id: TensorId, value: Value<E::Buffer>) {
        self.change(id, |slot| slot.value = value);
    }

    pub(crate) fn drop_handle(&mut self, id: TensorId) {
        self.change(id, |slot| slot.has_handle = false);
    }

    /// burn gives up its last handle with the tensor's last use, and sends no drop for it.
    pub(crate) fn add_reader(&mut self, tensor: &TensorIr) {
        self.change(tensor.id, |slot| {
            slot.readers += 1;
            slot.has_handle &= tensor.status != TensorStatus::ReadWrite;
        });
    }

    pub(crate) fn remove_reader(&mut self, id: TensorId) {
        self.change(id, |slot| slot.readers -= 1);
    }

    pub(crate) fn is_wanted(&self, id: TensorId) -> bool {
        self.slots.get(&id).is_some_and(Slot::is_wanted)
    }

    pub(crate) fn has_handles(&self) -> bool {
        self.slots.values().any(|slot| slot.has_handle)
    }

    pub(crate) fn is_pending(&self, id: TensorId) -> bool {
        matches!(self.slots.get(&id), Some(Slot { value: Value::Pending, .. }))
    }

    /// Frees what nothing wants. A drop does not do so at once, because one thread's drop of a shared handle
    /// can overtake another thread's last use of it.
    pub(crate) fn sweep(&mut self) {
        self.slots.retain(|_, slot| slot.is_wanted());
    }

    fn value(&self, id: TensorId) -> Result<&Value<E::Buffer>> {
        match self.slots.get(&id).map(|slot| &slot.value) {
            Some(Value::Failed(cause)) => bail!("{cause}"),
            Some(Value::Pending) => bail!("a tensor waits for a sum that some device has not joined"),
            Some(value) => Ok(value),
            None => bail!("a tensor was used after it was freed"),
        }
    }

    pub(crate) fn on_host(&self, tensor: &TensorIr, executor: &mut E) -> Result<TensorData> {
        match self.value(tensor.id)? {
            Value::Device(buffer) => executor.download(buffer, tensor),
            Value::Host(data) => Ok(data.clone()),
            Value::Pending | Value::Failed(_) => unreachable!("these are errors"),
        }
    }

    /// The store lets go of a buffer that nothing else wants, so that the executor can reuse it.
    pub(crate) fn on_device(&mut self, id: TensorId, device: usize, executor: &mut E) -> Result<E::Buffer> {
        let buffer = match self.value(id)? {
            Value::Device(buffer) => buffer.clone(),
            Value::Host(data) => executor.upload(data, device)?,
            Value::Pending | Value::Failed(_) => unreachable!("these are errors"),
        };
        if self.is_wanted(id) {
            self.set(id, Value::Device(buffer.clone()));
        } else {
            self.slots.remove(&id);
        }
        Ok(buffer)
    }

    pub(crate) fn copy(&self, id: TensorId, device: usize, executor: &mut E) -> Result<Value<E::Buffer>> {
        match self.value(id)? {
            Value::Device(buffer) => executor.copy(buffer, device).map(Value::Device),
            other => Ok(other.clone()),
        }
    }
}
