//! Sums tensors over a group through host memory.

use anyhow::Result;
use burn::tensor::{Tensor, TensorData};
use fulmen_collectives::Group;

/// Below this many elements, copying a tensor into the bucket costs less than a collective of its own.
const SMALL: usize = 1 << 14;

/// Small tensors share one flat, reused bucket. A large one is its own bucket: on the CPU its storage
/// is summed in place, with no copy at all.
#[derive(Default)]
pub(crate) struct Buckets {
    shared: Vec<f32>,
}

impl Buckets {
    /// The sum is taken in f32, whatever the tensors' type.
    pub(crate) fn all_reduce(&mut self, group: &mut Group, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        let homes: Vec<_> = tensors.iter().map(|tensor| (tensor.device(), tensor.dtype())).collect();
        let on_host = tensors.drain(..).map(Tensor::try_into_data_as::<f32>);
        let mut on_host = on_host.collect::<Result<Vec<TensorData>, _>>()?;
        let values =
            on_host.iter_mut().map(TensorData::as_mut_slice::<f32>).collect::<Result<Vec<_>, _>>()?;
        let (small, large): (Vec<_>, Vec<_>) = values.into_iter().partition(|values| values.len() < SMALL);

        large.into_iter().try_for_each(|values| group.all_reduce(values))?;
        self.shared.clear();
        small.iter().for_each(|values| self.shared.extend_from_slice(values));
        group.all_reduce(&mut self.shared)?;
        small.into_iter().fold(self.shared.as_slice(), |sums, values| {
            let (own, rest) = sums.split_at(values.len());
            values.copy_from_slice(own);
            rest
        });

        let back = |(data, (device, dtype))| Tensor::from_data(data, (&device, dtype));
        tensors.extend(on_host.into_iter().zip(homes).map(back));
        Ok(())
    }
}
