//! Many tensors as one, for a copy or a sum between devices. No tensor here has autodiff, or a known rank.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use crate::{Op, Spec, kernels_of};

/// Joined tensors start at multiples of this, so that a GPU can bind each without a copy.
pub const ALIGNMENT: usize = 1024;

/// Every wgpu device takes a buffer of so many f32.
const MOST_ELEMENTS: usize = 1 << 25;

/// Where each of the tensors of these `lengths` starts when they are joined.
pub fn starts(lengths: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    lengths
        .into_iter()
        .scan(0, |next, length| Some(std::mem::replace(next, *next + length.next_multiple_of(ALIGNMENT))))
}

/// One flat tensor of several, and what [`split`] needs. They have one type and elements, on a device with kernels.
pub fn join(tensors: Vec<Tensor<1>>) -> (Tensor<1>, Vec<Spec>) {
    let (parts, device) = (Vec::from_iter(tensors.iter().map(Spec::of)), tensors[0].device());
    let lengths = parts.iter().map(|part| part.shape.num_elements());
    let length = starts(lengths.clone()).zip(lengths).last().map_or(0, |(start, length)| start + length);
    let inputs = tensors.into_iter().map(|tensor| Some(tensor.into_dispatch())).collect();
    let kernels = kernels_of(device).expect("the device has kernels");
    (kernels.call_for_one(Op::Join, inputs, Spec::new([length], parts[0].dtype)), parts)
}

/// Undoes [`join`], on any device with kernels.
pub fn split(joined: Tensor<1>, parts: Vec<Spec>) -> Vec<Tensor<1>> {
    let kernels = kernels_of(joined.device()).expect("the device has kernels");
    let outputs =
        kernels.call(Op::Split, vec![Some(joined.into_dispatch())], parts.into_iter().map(Some).collect());
    outputs.into_iter().flatten().collect()
}

/// The same values, which keep no other tensor's memory alive.
pub fn separate(tensor: Tensor<1>) -> Tensor<1> {
    let spec = Spec::of(&tensor);
    let Some(kernels) = kernels_of(tensor.device()).filter(|it| it.gives_views() && spec.is_supported())
    else {
        return tensor;
    };
    kernels.call_for_one(Op::Cast, vec![Some(tensor.into_dispatch())], spec)
}

/// Maps the elements of `tensors`, which are on one device, in as few calls of `map` as that device allows. If the
/// results are on another device, that must have kernels when this one has.
pub fn as_flat(tensors: Vec<Tensor<1>>, mut map: impl FnMut(Tensor<1>) -> Tensor<1>) -> Vec<Tensor<1>> {
    let can_join = tensors.first().is_some_and(|first| kernels_of(first.device()).is_some());
    let (mut runs, mut length) = (Vec::<Vec<Tensor<1>>>::new(), 0);
    for tensor in tensors {
        let spec = Spec::of(&tensor);
        let own = spec.shape.num_elements().next_multiple_of(ALIGNMENT);
        let fits = |run: &&mut Vec<Tensor<1>>| {
            let first = Spec::of(&run[0]);
            first.dtype == spec.dtype
                && first.is_supported()
                && spec.is_supported()
                && length + own <= MOST_ELEMENTS
        };
        match runs.last_mut().filter(|_| can_join).filter(fits) {
            Some(run) => run.push(tensor),
            None => {
                runs.push(vec![tensor]);
                length = 0;
            }
        }
        length += own;
    }
    let map_run = |mut run: Vec<Tensor<1>>| {
        if run.len() == 1 {
            return vec![map(run.remove(0))];
        }
        let (joined, parts) = join(run);
        split(map(joined), parts)
    };
    runs.into_iter().flat_map(map_run).collect()
}

/// `to_device`, by the fastest route that the `device` has.
pub fn copy_to<const D: usize, K: Basic>(tensor: Tensor<D, K>, device: &Device) -> Tensor<D, K> {
    let moves = tensor.dtype().is_float() && tensor.device() != *device;
    match moves.then(|| kernels_of(device.clone())).flatten() {
        Some(kernels) => {
            let device = device.clone().without_autodiff();
            Tensor::from_bridge(
                kernels.receive(Tensor::from_bridge(tensor.into_bridge()), &device).into_bridge(),
            )
        }
        None => tensor.to_device(device),
    }
}

/// The same for many tensors of one device, in a few large copies.
pub fn copy_all_to(tensors: Vec<Tensor<1>>, device: &Device) -> Vec<Tensor<1>> {
    if kernels_of(device.clone()).is_some() {
        as_flat(tensors, |tensor| copy_to(tensor, device))
    } else {
        tensors.into_iter().map(|tensor| tensor.to_device(device)).collect()
    }
}
