//! Collectives on tensors, through an interconnect where there is one and otherwise through the host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burn::tensor::{Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::interconnect::{DeviceCollectives, guard_interconnect};
use super::world::World;
use super::{Backend, Interconnect, TensorCollectives, distributed};
use crate::codec;
use crate::error::{Result, refuse};
use crate::model::Tensors;

/// The members of a mesh that hold copies of the same parameters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Axis {
    /// Every device has a replica of the model.
    Devices,
    /// Every process has one replica, spread over its devices.
    Processes,
}

/// The replicas that gradients are summed over. Every rank must make the same calls, in the same order.
///
/// Its collectives bypass the coordinator, which must have no request open on any rank.
#[derive(Clone)]
pub struct Group {
    backend: Arc<dyn Backend>,
    world: Arc<World>,
    interconnect: Option<Arc<DeviceCollectives>>,
}

impl Group {
    /// The group along `axis`. If that is of several devices, `connect` may give them an interconnect.
    pub(super) fn along(
        axis: Axis,
        backend: Arc<dyn Backend>,
        world: Arc<World>,
        devices: Vec<Device>,
        connect: impl FnOnce() -> anyhow::Result<Option<Box<dyn Interconnect>>>,
    ) -> Result<Self> {
        let is_of_several_devices = axis == Axis::Devices && world.size() * devices.len() > 1;
        let interconnect =
            if is_of_several_devices { guard_interconnect("connect the devices", connect)? } else { None };
        let interconnect = interconnect.map(|inner| Arc::new(DeviceCollectives { inner, devices }));
        Ok(Self { backend, world, interconnect })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// Whether tensors go straight to the strategy's own transport, through no wrapper and no interconnect.
    pub fn is_direct(&self) -> bool {
        self.interconnect.is_none() && !self.backend.is_wrapper()
    }

    pub(crate) fn has_interconnect(&self) -> bool {
        self.interconnect.is_some()
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        self.require_others()?;
        distributed(|| {
            self.backend
                .all_gather(&codec::to_bytes(&value)?)?
                .iter()
                .map(|it| codec::from_bytes(it))
                .collect()
        })
    }

    /// Replaces each tensor by its sum over the ranks, which must all have the same parameters in `tensors`.
    pub fn all_reduce(&self, tensors: &mut Tensors) -> Result<()> {
        let indices: Vec<_> = tensors.indices().collect();
        tensors.exchange(&indices, |list| self.all_reduce_list(list))
    }

    pub(crate) fn all_reduce_list(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.run("sum over the devices", |route| route.all_reduce(tensors))
    }

    /// The sum of every device's gradients, on this process's first device. `sums` has those of its first few
    /// devices. `present` lists the parameters that any device of the job has a gradient for, and a device that
    /// lacks one adds zeros. `device_of` tells where a parameter lives.
    pub(crate) fn all_reduce_gradients<'a>(
        &self,
        sums: Vec<Tensors>,
        present: &[usize],
        device_of: impl Fn(&str) -> &'a Device,
    ) -> Result<Tensors> {
        const ACTION: &str = "sum the gradients over the devices";
        // A wrapper is shown one sum for the whole process, as it is without an interconnect.
        let is_wrapped = self.size() > 1 && self.backend.is_wrapper();
        if let Some(interconnect) = self.interconnect.as_ref().filter(|_| !is_wrapped && !present.is_empty())
        {
            return guard_interconnect(ACTION, || interconnect.all_reduce_per_device(sums, present));
        }
        let mut sum = Tensors::sum(sums, &device_of);
        if self.size() > 1 {
            sum.fill_with_zeros(present, device_of);
            sum.exchange(present, |list| self.run(ACTION, |route| route.all_reduce(list)))?;
        }
        Ok(sum)
    }

    /// Replaces `parts[r]` on rank `r` by its sum over the ranks. The other parts may be emptied.
    pub fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.run("sum the gradients over the devices", |route| route.reduce_scatter(parts))
    }

    /// Replaces `parts[r]` by rank `r`'s. The host writes into the tensors' own storage if nothing else holds it,
    /// so on that route `release` is called first, to drop the caller's other handles.
    pub fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>], release: impl FnOnce()) -> Result<()> {
        if self.interconnect.is_none() {
            release();
        }
        self.run("pass the weights between the devices", |route| route.all_gather_parts(parts))
    }

    fn require_others(&self) -> Result<()> {
        if self.world.is_joining.load(Relaxed) {
            refuse!(
                "the gradient sync makes a collective at the start of a run, which a joining process cannot"
            );
        }
        Ok(())
    }

    /// Makes a collective over the ranks. `action` describes it in an interconnect's error.
    fn run(
        &self,
        action: &str,
        collective: impl FnOnce(&dyn TensorCollectives) -> anyhow::Result<()>,
    ) -> Result<()> {
        self.require_others()?;
        let host = self.backend.as_ref();
        match &self.interconnect {
            _ if self.size() == 1 => Ok(()),
            None => distributed(|| collective(host)),
            Some(devices) if host.is_wrapper() => {
                guard_interconnect(action, || devices.with_current(|| collective(host)))
            }
            Some(devices) => guard_interconnect(action, || collective(devices.as_ref())),
        }
    }
}
