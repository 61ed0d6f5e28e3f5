//! Items before they are collated: where they come from, and what is done to each.

use std::sync::Arc;

use anyhow::{Context, Result};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;

use super::loader::{Extent, ItemRef, Key, Loader, Opener};
use super::{DataLoader, Stream};
use crate::error::guard;
use crate::seed::{self, HostRng, Purpose};

/// Loads one item. The second argument seeds its transforms.
type Fetch<I> = Box<dyn Fn(&Key, u64) -> Result<I> + Send + Sync>;

/// Items of type `I`, on their way to a [`DataLoader`].
#[doc(alias = "Dataset")]
pub struct Source<I> {
    extent: Extent,
    fetch: Fetch<I>,
}

impl<I: 'static> Source<I> {
    /// The items of a burn dataset.
    pub fn dataset<E>(dataset: impl Dataset<I, E> + 'static) -> Self
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        Self::from_fn(dataset.len(), move |index| Ok(dataset.get(index)?))
    }

    /// Items that are already in memory.
    pub fn items(items: Vec<I>) -> Self
    where
        I: Clone + Send + Sync,
    {
        Self::from_fn(items.len(), move |index| Ok(items[index].clone()))
    }

    /// `len` items, loaded by index.
    pub fn from_fn(len: usize, load: impl Fn(usize) -> Result<I> + Send + Sync + 'static) -> Self {
        let fetch = move |key: &Key, _| match key {
            Key::Index(index) => load(*index),
            Key::Read(_) => unreachable!("a dataset's keys are indices"),
        };
        Self { extent: Extent::Indexed { len }, fetch: Box::new(fetch) }
    }

    /// The items of a stream.
    pub fn stream(stream: impl Stream<Item = I>) -> Self
    where
        I: Clone + Send + Sync,
    {
        let partitions = stream.partitions();
        let open: Opener = Arc::new(move |cursor| {
            Ok(Box::new(stream.open(cursor)?.map(|item| Ok(Key::Read(Arc::new(item?))))))
        });
        let fetch = |key: &Key, _| match key {
            Key::Read(item) => Ok(item.downcast_ref::<I>().expect("a stream has one type of item").clone()),
            Key::Index(_) => unreachable!("a stream's keys are items"),
        };
        Self { extent: Extent::Stream { partitions, open }, fetch: Box::new(fetch) }
    }

    /// Applies `transform` to each item as it is loaded. Its generator is derived from the seed, the
    /// epoch and the item's position, so it draws the same on any worker, rank or resumed run.
    pub fn transform<J>(
        self,
        transform: impl Fn(I, &mut HostRng) -> Result<J> + Send + Sync + 'static,
    ) -> Source<J> {
        let Self { extent, fetch } = self;
        let fetch = move |key: &Key, seed: u64| {
            let item = fetch(key, seed::derive(seed, Purpose::Item, &[]))?;
            transform(item, &mut seed::host_rng(seed))
        };
        Source { extent, fetch: Box::new(fetch) }
    }

    /// Makes a loader that collates each micro-batch's items with a burn batcher.
    pub fn batcher<B: Send + 'static>(self, batcher: impl Batcher<I, B> + 'static) -> DataLoader<B> {
        self.collate(move |items, device| batcher.batch(items, device))
    }

    /// Makes a loader that collates each micro-batch's items with a function. It must draw nothing from
    /// the device's generator: put randomness in a transform or in the step.
    pub fn collate<B: Send + 'static>(
        self,
        collate: impl Fn(Vec<I>, &Device) -> B + Send + Sync + 'static,
    ) -> DataLoader<B> {
        let Self { extent, fetch } = self;
        let load = move |items: &[ItemRef], epoch_seed: u64, device: &Device| {
            let mut loaded = Vec::with_capacity(items.len());
            for item in items {
                let seed = seed::derive(epoch_seed, Purpose::Item, &[item.position]);
                loaded.push(guard(|| fetch(&item.key, seed)).with_context(|| item.to_string())?);
            }
            let batch = guard(|| Ok(collate(loaded, device)));
            Ok(Box::new(
                batch.with_context(|| format!("collating the micro-batch that starts with {}", items[0]))?,
            ) as _)
        };
        DataLoader::from_erased(Loader::new(extent, Arc::new(load)))
    }
}

impl<B: Send + 'static> DataLoader<B> {
    /// A loader for a burn dataset and batcher. [`Source`] makes the other kinds.
    pub fn new<I: 'static, E>(
        dataset: impl Dataset<I, E> + 'static,
        batcher: impl Batcher<I, B> + 'static,
    ) -> Self
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        Source::dataset(dataset).batcher(batcher)
    }
}
