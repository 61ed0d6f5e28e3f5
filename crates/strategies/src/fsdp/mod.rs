//! Fully sharded data parallelism: how a block of weights is gathered, and how its gradients are summed.

mod blocks;
mod in_place;
mod prefetch;

use burn::tensor::{DType, Device, Tensor};
use fulmen_core::internal::{Group, Part, Prefetcher, Sharding};
use fulmen_core::{Error, Parameter};

use crate::link::Link;

/// An interconnect or a wrapping strategy gets each rank's parts as tensors of their own, which costs more copies.
pub(crate) struct Fsdp(pub(crate) Link);

fn parts_of(group: &Group) -> impl Iterator<Item = Part> {
    (0..group.size()).map(|rank| Part { rank, ranks: group.size() })
}

impl Sharding for Fsdp {
    fn blocks(&self, parameters: &[&Parameter], most_bytes: usize) -> Vec<Vec<usize>> {
        blocks::group(parameters.iter().map(|it| (it.path(), it.bytes())), most_bytes)
    }

    fn gather(
        &self,
        shards: Vec<(usize, Option<Tensor<1>>)>,
        like: (&Device, DType),
        group: &Group,
    ) -> Result<Vec<Tensor<1>>, Error> {
        if group.is_direct() {
            return self
                .0
                .collective(Vec::new, |link, _| in_place::gather(link, shards, like))
                .map_err(Error::Distributed);
        }
        let (lengths, own): (Vec<_>, Vec<_>) = shards.into_iter().unzip();
        let mut own = own.into_iter().flatten();
        let list = |part: Part| {
            let ranges =
                lengths.iter().map(|&elements| part.range(elements)).filter(|range| !range.is_empty());
            if part.rank == group.rank() {
                own.by_ref().collect()
            } else {
                ranges.map(|it| Tensor::empty([it.len()], like)).collect()
            }
        };
        let mut lists: Vec<Vec<_>> = parts_of(group).map(list).collect();
        group.all_gather_parts(&mut lists, || ())?;
        let mut lists: Vec<_> = lists.into_iter().map(Vec::into_iter).collect();
        // Only the first ranks have a part of a weight with fewer elements than there are ranks.
        let join = |&elements: &usize| {
            Tensor::cat(lists.iter_mut().take(elements).flat_map(Iterator::next).collect(), 0)
        };
        Ok(lengths.iter().map(join).collect())
    }

    fn reduce_scatter(
        &self,
        gradients: Vec<Tensor<1>>,
        group: &Group,
    ) -> Result<Vec<Option<Tensor<1>>>, Error> {
        if group.is_direct() {
            return self
                .0
                .collective(Vec::new, |link, _| in_place::reduce_scatter(link, gradients))
                .map_err(Error::Distributed);
        }
        let (mut lists, mut has_part) = (vec![Vec::new(); group.size()], Vec::new());
        for gradient in gradients {
            let [elements] = gradient.dims();
            for (part, list) in parts_of(group).zip(&mut lists).take(elements) {
                list.push(gradient.clone().slice(part.range(elements)));
            }
            has_part.push(group.rank() < elements);
        }
        group.reduce_scatter(&mut lists)?;
        let mut own = lists.swap_remove(group.rank()).into_iter();
        Ok(has_part.into_iter().map(|has_part| has_part.then(|| own.next()).flatten()).collect())
    }

    fn prefetcher(&self) -> Box<dyn Prefetcher> {
        Box::<prefetch::Trace>::default()
    }
}
