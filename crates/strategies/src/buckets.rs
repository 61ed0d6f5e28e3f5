//! Passes tensors through a group by way of host memory. Sums are in f32 whatever their type.

use anyhow::Result;
use burn::tensor::{DType, Device, Tensor, TensorData};
use fulmen_collectives::Group;

/// Below this many elements, copying a tensor into the bucket costs less than a collective of its own.
const SMALL: usize = 1 << 14;

/// Small tensors share one flat, reused bucket. A large one is its own bucket.
#[derive(Default)]
pub(crate) struct Buckets {
    shared: Vec<f32>,
}

impl Buckets {
    pub(crate) fn all_reduce(&mut self, group: &mut Group, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        let mut on_host = OnHost::take(tensors)?;
        let (small, large): (Vec<_>, Vec<_>) =
            on_host.values()?.into_iter().partition(|values| values.len() < SMALL);

        large.into_iter().try_for_each(|values| group.all_reduce(values))?;
        self.shared.clear();
        small.iter().for_each(|values| self.shared.extend_from_slice(values));
        group.all_reduce(&mut self.shared)?;
        small.into_iter().fold(self.shared.as_slice(), |sums, values| {
            let (own, rest) = sums.split_at(values.len());
            values.copy_from_slice(own);
            rest
        });
        *tensors = on_host.into_tensors();
        Ok(())
    }
}

pub(crate) fn reduce_scatter(group: &mut Group, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
    let mut on_host = OnHost::take_all(parts)?;
    group.reduce_scatter_parts(&mut OnHost::all_values(&mut on_host)?)?;
    parts[group.rank()] = on_host.swap_remove(group.rank()).into_tensors();
    Ok(())
}

/// Nothing is added, so the values travel in their own type.
pub(crate) fn all_gather(group: &mut Group, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
    let take = |part| OnHost::take_as(part, |tensor| Ok(tensor.try_into_data()?));
    let mut on_host = parts.iter_mut().map(take).collect::<Result<Vec<_>>>()?;
    let lengths = Vec::from_iter(on_host.iter().map(|part| part.0.len()));
    let all = on_host.iter_mut().flat_map(|part| &mut part.0).map(|(data, ..)| data);
    let outcome = TensorData::with_bytes_mut(all, |buffers| {
        let mut buffers = buffers.into_iter().map(|bytes| &mut bytes[..]);
        let mut lists =
            Vec::from_iter(lengths.into_iter().map(|length| buffers.by_ref().take(length).collect()));
        group.all_gather_byte_parts(&mut lists)
    });
    parts.iter_mut().zip(on_host).for_each(|(part, on_host)| *part = on_host.into_tensors());
    Ok(outcome?)
}

/// Tensors' values, and where they came from. On the CPU this is their own storage, with no copy.
struct OnHost(Vec<(TensorData, Device, DType)>);

impl OnHost {
    fn take(tensors: &mut Vec<Tensor<1>>) -> Result<Self> {
        Self::take_as(tensors, |tensor| Ok(tensor.try_into_data_as::<f32>()?))
    }

    fn take_as(tensors: &mut Vec<Tensor<1>>, data_of: fn(Tensor<1>) -> Result<TensorData>) -> Result<Self> {
        let read = |tensor: Tensor<1>| {
            let (device, dtype) = (tensor.device(), tensor.dtype());
            Ok((data_of(tensor)?, device, dtype))
        };
        tensors.drain(..).map(read).collect::<Result<_>>().map(Self)
    }

    fn take_all(parts: &mut [Vec<Tensor<1>>]) -> Result<Vec<Self>> {
        parts.iter_mut().map(Self::take).collect()
    }

    fn all_values(parts: &mut [Self]) -> Result<Vec<Vec<&mut [f32]>>> {
        parts.iter_mut().map(Self::values).collect()
    }

    fn values(&mut self) -> Result<Vec<&mut [f32]>> {
        self.0.iter_mut().map(|(data, ..)| Ok(data.as_mut_slice()?)).collect()
    }

    fn into_tensors(self) -> Vec<Tensor<1>> {
        self.0.into_iter().map(|(data, device, dtype)| Tensor::from_data(data, (&device, dtype))).collect()
    }
}
