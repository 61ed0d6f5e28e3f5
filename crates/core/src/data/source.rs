//! Items before they are collated: where they come from, and what is done to each.

use std::sync::Arc;

use anyhow::{Context, Result};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;

use super::corrupt::Corrupt;
use super::loader::{Extent, ItemRef, Key, Loaded, Loader, Opener};
use super::{DataLoader, Stream};
use crate::error::guard;
use crate::seed::{self, HostRng, Purpose};

/// Loads one item. The second argument seeds its transforms.
type Fetch<I> = Arc<dyn Fn(&Key, u64) -> Result<I> + Send + Sync>;

/// Items of type `I`, on their way to a [`DataLoader`]. Cloning is cheap and shares the items.
#[doc(alias = "Dataset")]
pub struct Source<I> {
    pub(super) extent: Extent,
    pub(super) fetch: Fetch<I>,
    fingerprint: Option<String>,
    skips_corrupt: bool,
}

impl<I> Clone for Source<I> {
    fn clone(&self) -> Self {
        Self {
            extent: self.extent.clone(),
            fetch: self.fetch.clone(),
            fingerprint: self.fingerprint.clone(),
            skips_corrupt: self.skips_corrupt,
        }
    }
}

impl<I: 'static> Source<I> {
    fn new(extent: Extent, fetch: Fetch<I>) -> Self {
        Self { extent, fetch, fingerprint: None, skips_corrupt: false }
    }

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
            Key::Read(..) => unreachable!("a dataset's keys are indices"),
        };
        Self::new(Extent::Indexed { len }, Arc::new(fetch))
    }

    /// The items of a stream.
    pub fn stream(stream: impl Stream<Item = I>) -> Self
    where
        I: Clone + Send + Sync,
    {
        let (partitions, stream) = (stream.partitions(), Arc::new(stream));
        let open: Opener = Arc::new(move |cursor| {
            let (items, stream) = (stream.open(cursor)?, stream.clone());
            let key = move |item: I| {
                let bookmark = stream.bookmark(&item);
                Key::Read(Arc::new(item), bookmark)
            };
            Ok(Box::new(items.map(move |item| item.map(&key))))
        });
        let fetch = |key: &Key, _| match key {
            Key::Read(item, _) => {
                Ok(item.downcast_ref::<I>().expect("a stream has one type of item").clone())
            }
            Key::Index(_) => unreachable!("a stream's keys are items"),
        };
        Self::new(Extent::Stream { partitions, open }, Arc::new(fetch))
    }

    /// Names the content, as by a hash or a version, in addition to any earlier name. A run refuses to resume on
    /// training data with another fingerprint, and so do ranks that differ in it.
    pub fn fingerprint(self, fingerprint: impl Into<String>) -> Self {
        let all = Vec::from_iter(self.fingerprint.into_iter().chain([fingerprint.into()]));
        Self { fingerprint: Some(all.join(", ")), ..self }
    }

    /// Leaves an item out of its batch if it cannot be loaded, or a transform before this call fails on it. Such
    /// items are counted as `skipped_items`, and the first few get a warning.
    ///
    /// A panic or an [`io::Error`](std::io::Error) still ends the run, since neither is the item's fault.
    pub fn skip_corrupt(self) -> Self {
        let fetch = self.fetch;
        let fetch = move |key: &Key, seed| fetch(key, seed).map_err(Corrupt::mark);
        Self { fetch: Arc::new(fetch), skips_corrupt: true, ..self }
    }

    /// Applies `transform` to each item as it is loaded. Its generator is derived from the seed, the
    /// epoch and the item's position, so it draws the same on any worker, rank or resumed run.
    pub fn transform<J>(
        self,
        transform: impl Fn(I, &mut HostRng) -> Result<J> + Send + Sync + 'static,
    ) -> Source<J> {
        let Self { extent, fetch, fingerprint, skips_corrupt } = self;
        let fetch = move |key: &Key, seed: u64| {
            let item = fetch(key, seed::derive(seed, Purpose::Item, &[]))?;
            transform(item, &mut seed::host_rng(seed))
        };
        Source { extent, fetch: Arc::new(fetch), fingerprint, skips_corrupt }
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
        let Self { extent, fetch, fingerprint, skips_corrupt } = self;
        let load = move |items: &[ItemRef], epoch_seed: u64, device: &Device| {
            let (mut loaded, mut skipped) = (Vec::with_capacity(items.len()), Vec::new());
            for item in items {
                let seed = seed::derive(epoch_seed, Purpose::Item, &[item.position]);
                match guard(|| fetch(&item.key, seed)).with_context(|| item.to_string()) {
                    Ok(fetched) => loaded.push(fetched),
                    Err(cause) if cause.is::<Corrupt>() => skipped.push((item.position, cause)),
                    Err(cause) => return Err(cause),
                }
            }
            let batch = guard(|| Ok((!loaded.is_empty()).then(|| Box::new(collate(loaded, device)) as _)))
                .with_context(|| format!("collating the micro-batch that starts with {}", items[0]))?;
            Ok(Loaded { batch, skipped })
        };
        DataLoader::from_erased(Loader { fingerprint, skips_corrupt, ..Loader::new(extent, Arc::new(load)) })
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
