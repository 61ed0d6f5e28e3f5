//! `fsdp`'s collectives on ranges of whole host buffers, which on the CPU are the tensors' own storage.

use anyhow::Result;
use burn::tensor::{DType, Device, Tensor, TensorData};
use fulmen_collectives::Group;
use fulmen_core::internal::Part;

/// For each rank, its part of each buffer. An element takes `width` values.
fn by_rank<'a, T>(
    buffers: impl Iterator<Item = &'a mut [T]>,
    width: usize,
    ranks: usize,
) -> Vec<Vec<&'a mut [T]>> {
    let mut lists: Vec<Vec<_>> = (0..ranks).map(|_| Vec::new()).collect();
    for mut rest in buffers {
        let elements = rest.len() / width;
        for (rank, list) in lists.iter_mut().enumerate() {
            list.extend(rest.split_off_mut(..Part { rank, ranks }.range(elements).len() * width));
        }
    }
    lists
}

pub(super) fn gather(
    group: &mut Group,
    shards: Vec<(usize, Option<Tensor<1>>)>,
    like @ (_, dtype): (&Device, DType),
) -> Result<Vec<Tensor<1>>> {
    let own = Part { rank: group.rank(), ranks: group.world_size() };
    let with_own_part = |(elements, shard): (usize, Option<Tensor<1>>)| {
        let place = |whole: Tensor<1>, shard| whole.slice_assign(own.range(elements), shard);
        shard.into_iter().fold(Tensor::empty([elements], like), place).try_into_data()
    };
    let mut wholes = shards.into_iter().map(with_own_part).collect::<Result<Vec<_>, _>>()?;
    TensorData::with_bytes_mut(&mut wholes, |buffers| {
        group.all_gather_byte_parts(&mut by_rank(
            buffers.into_iter().map(|it| &mut it[..]),
            dtype.size(),
            own.ranks,
        ))
    })?;
    Ok(wholes.into_iter().map(|whole| Tensor::from_data(whole, like)).collect())
}

pub(super) fn reduce_scatter(group: &mut Group, gradients: Vec<Tensor<1>>) -> Result<Vec<Option<Tensor<1>>>> {
    let devices: Vec<_> = gradients.iter().map(Tensor::device).collect();
    let mut wholes =
        gradients.into_iter().map(Tensor::try_into_data_as::<f32>).collect::<Result<Vec<_>, _>>()?;
    let buffers = wholes.iter_mut().map(TensorData::as_mut_slice::<f32>).collect::<Result<Vec<_>, _>>()?;
    let mut lists = by_rank(buffers.into_iter(), 1, group.world_size());
    group.reduce_scatter_parts(&mut lists)?;
    let copy = |(sum, device): (&&mut [f32], &Device)| {
        (!sum.is_empty())
            .then(|| Tensor::from_data(TensorData::new(sum.to_vec(), [sum.len()]), (device, DType::F32)))
    };
    Ok(lists[group.rank()].iter().zip(&devices).map(copy).collect())
}
