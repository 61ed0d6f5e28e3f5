//! Serves this rank's shards to all ranks, and keeps the few gathered blocks that are in use.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Device, FloatDType, Tensor};

use super::device::LocalDevice;
use super::sharding::{Prefetcher, Sharding};
use crate::Tensors;
use crate::comm::{BlockKey, Coordinator, Fetch, Group};
use crate::error::{Result, refuse};
use crate::model::{Gatherer, Layout, Model, Variant};
use crate::options::Options;
use crate::precision::recast;
use crate::update_kernels::UpdateKernels;

/// A layer may alternate between its own block and one other, such as a shared embedding's.
const KEPT_BLOCKS: usize = 2;

pub(super) struct ShardedWeights {
    coordinator: Arc<Coordinator>,
    server: Arc<Server>,
    /// For each sharded parameter, its block and its place in that.
    places: Vec<Option<(usize, usize)>>,
    cache: Mutex<Cache>,
}

/// What the coordinator needs to gather a block for any rank.
struct Server {
    sharding: Arc<dyn Sharding>,
    layout: Arc<Layout>,
    blocks: Vec<Vec<usize>>,
    device: Device,
    kernels: Option<Arc<dyn UpdateKernels>>,
    compute_dtype: FloatDType,
    published: Mutex<Published>,
}

#[derive(Default)]
struct Published {
    shards: Vec<Option<Tensor<1>>>,
    changes: u64,
    for_evaluation: Option<Tensors>,
    changes_for_evaluation: u64,
}

struct Cache {
    /// The latest is last.
    recent: VecDeque<(BlockKey, Vec<Tensor<1>>)>,
    coming: Option<(BlockKey, Fetch)>,
    prefetcher: Option<Box<dyn Prefetcher>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ShardedWeights {
    /// No rank may gather until all have [published](Self::publish).
    pub(super) fn new(
        sharding: Arc<dyn Sharding>,
        coordinator: Arc<Coordinator>,
        layout: &Arc<Layout>,
        device: &LocalDevice,
        options: &Options,
    ) -> Result<Arc<Self>> {
        let (indices, shardable): (Vec<_>, Vec<_>) =
            layout.parameters.iter().enumerate().filter(|(_, it)| it.is_shardable()).unzip();
        let mut blocks = sharding.blocks(&shardable, options.bucket_bytes());
        let mut places = vec![None; layout.parameters.len()];
        for (block, members) in blocks.iter_mut().enumerate() {
            for (place, member) in members.iter_mut().enumerate() {
                *member = indices[*member];
                places[*member] = Some((block, place));
            }
        }
        let server = Arc::new(Server {
            sharding: sharding.clone(),
            layout: layout.clone(),
            blocks,
            device: device.device.clone(),
            kernels: device.update_kernels.clone(),
            compute_dtype: options.precision.compute_dtype(),
            published: Mutex::default(),
        });
        device.processor.capacity().map_or(Ok(()), |capacity| server.require_room(capacity))?;
        let serving = server.clone();
        coordinator.serve_weights(Box::new(move |key, group| serving.gather(key, group)));
        let prefetcher = options.overlaps().then(|| sharding.prefetcher());
        let cache = Mutex::new(Cache { recent: VecDeque::new(), coming: None, prefetcher });
        Ok(Arc::new(Self { coordinator, server, places, cache }))
    }

    pub(super) fn sharding(&self) -> &Arc<dyn Sharding> {
        &self.server.sharding
    }

    pub(super) fn blocks(&self) -> &[Vec<usize>] {
        &self.server.blocks
    }

    /// Waits until no rank reads the shards, and lets go of them, so that they can change in place. There must be
    /// no collective before they are published again.
    pub(super) fn withdraw(&self) -> Result<()> {
        self.coordinator.barrier()?;
        self.release_blocks();
        lock(&self.server.published).shards.clear();
        Ok(())
    }

    pub(super) fn publish(self: &Arc<Self>, model: &mut Model) {
        let mut published = lock(&self.server.published);
        published.shards = model.shards().map(|shards| shards.values.clone()).unwrap_or_default();
        published.changes += 1;
        model.gather_with(self.clone());
    }

    pub(super) fn publish_for_evaluation(&self, weights: Option<Tensors>) -> Result<()> {
        self.coordinator.barrier()?;
        self.release_blocks();
        let mut published = lock(&self.server.published);
        published.for_evaluation = weights;
        published.changes_for_evaluation += 1;
        Ok(())
    }

    /// Call it between two passes.
    pub(super) fn release_blocks(&self) {
        let mut cache = lock(&self.cache);
        (cache.recent, cache.coming) = (VecDeque::new(), None);
        cache.prefetcher.iter_mut().for_each(|prefetcher| prefetcher.restart());
    }
}

impl Gatherer for ShardedWeights {
    fn version(&self, variant: Variant) -> u64 {
        let published = lock(&self.server.published);
        published.changes + if variant.is_for_evaluation { published.changes_for_evaluation } else { 0 }
    }

    fn gather(&self, variant: Variant, parameter: usize) -> Result<Tensor<1>> {
        let (block, place) = self.places[parameter].expect("the parameter is sharded");
        let (key, mut cache) = (BlockKey { variant, block }, lock(&self.cache));
        if let Some((_, weights)) = cache.recent.back().filter(|(latest, _)| *latest == key) {
            return Ok(weights[place].clone());
        }
        let kept =
            cache.recent.iter().position(|(other, _)| *other == key).and_then(|it| cache.recent.remove(it));
        if cache.recent.len() == KEPT_BLOCKS {
            cache.recent.pop_front();
        }
        let weights = match (kept, cache.coming.take_if(|(coming, _)| *coming == key)) {
            (Some((_, weights)), _) => weights,
            (_, Some((_, fetch))) => fetch.wait()?,
            _ => self.coordinator.fetch(key)?,
        };
        let weight = weights[place].clone();
        cache.recent.push_back((key, weights));

        let next = cache.prefetcher.as_mut().and_then(|prefetcher| prefetcher.next_after(block));
        let mut known =
            cache.recent.iter().map(|(key, _)| key).chain(cache.coming.iter().map(|(key, _)| key));
        let next = next.map(|block| BlockKey { variant, block }).filter(|next| !known.any(|key| key == next));
        drop(known);
        if let Some(next) = next {
            cache.coming = Some((next, self.coordinator.prefetch(next)));
        }
        Ok(weight)
    }
}

impl Server {
    fn gather(&self, BlockKey { variant, block }: BlockKey, group: &Group) -> Result<Vec<Tensor<1>>> {
        let (members, published) = (&self.blocks[block], lock(&self.published));
        let stored = FloatDType::from(self.layout.parameters[members[0]].dtype);
        let dtype = if variant.is_cast { self.compute_dtype } else { stored };
        let given = published.for_evaluation.as_ref().filter(|_| variant.is_for_evaluation);
        let shard = |&index: &usize| {
            let own = given.and_then(|given| given.at(index)).or(published.shards[index].as_ref());
            (
                self.layout.parameters[index].elements(),
                own.map(|it| self.cast(self.cast(it.clone(), stored), dtype)),
            )
        };
        let shards = members.iter().map(shard).collect();
        drop(published);
        self.sharding.gather(shards, (&self.device, dtype.into()), group)
    }

    fn cast(&self, shard: Tensor<1>, to: FloatDType) -> Tensor<1> {
        match self.kernels.as_ref().filter(|_| (shard.dtype(), to) == (DType::F32, FloatDType::BF16)) {
            Some(kernels) => kernels.cast(vec![shard], to).remove(0),
            None => recast(shard, to),
        }
    }

    /// A block and its gradient are whole on the device at the same time.
    fn require_room(&self, capacity: u64) -> Result<()> {
        for members in &self.blocks {
            let parameters = || members.iter().map(|&index| &self.layout.parameters[index]);
            let copies = |parameter: &crate::Parameter| 1 + usize::from(parameter.is_trainable());
            let elements: usize = parameters().map(|it| it.elements() * copies(it)).sum();
            let bytes = (elements * DType::from(self.compute_dtype).size()) as u64;
            if let Some(largest) = parameters().max_by_key(|it| it.elements()).filter(|_| bytes > capacity) {
                refuse!(
                    "the block with `{}` needs {bytes} bytes while `fsdp` has it whole with its gradient, and the \
                     device has {capacity}; lower bucket_cap_mb, compute in 16 bits, or split that layer",
                    largest.path()
                );
            }
        }
        Ok(())
    }
}
