//! The sum of every device's gradients, taken by the accelerator's interconnect.

use burn::tensor::Tensor;

use super::Lane;
use crate::error::Result;
use crate::interconnect::attempt;
use crate::precision::widen;
use crate::{Interconnect, Tensors};

/// Replaces `first`, the first device's tensors, by the sum over the job of whatever `is_present`. `others`
/// are those of the further devices that had a slice. A device that lacks a tensor adds zeros.
pub(super) fn add_devices(
    interconnect: &dyn Interconnect,
    lanes: &[Lane],
    first: &mut Tensors,
    mut others: Vec<Tensors>,
    is_present: &[bool],
) -> Result<()> {
    let indices: Vec<_> = (0..is_present.len()).filter(|&index| is_present[index]).collect();
    if indices.is_empty() {
        return Ok(());
    }
    others.resize(lanes.len() - 1, Tensors::empty(first.layout.clone()));
    let list = |(Tensors { layout, values, .. }, lane): (&mut Tensors, &Lane)| {
        let own_or_zeros = |&index: &usize| {
            let parameter = &layout.parameters[index];
            let zeros = || widen(Tensor::zeros([parameter.elements()], (&lane.device, parameter.dtype)));
            values[index].take().unwrap_or_else(zeros)
        };
        indices.iter().map(own_or_zeros).collect::<Vec<_>>()
    };
    let mut lists: Vec<_> = [&mut *first].into_iter().chain(&mut others).zip(lanes).map(list).collect();
    attempt("sum the gradients over the devices", || interconnect.all_reduce(&mut lists))?;
    indices.into_iter().zip(lists.swap_remove(0)).for_each(|(index, sum)| first.values[index] = Some(sum));
    Ok(())
}
