//! A description of how to batch some items. It holds no position: the run does.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::order::Shuffled;
use super::{Bookmark, Cursor, Items, Order};
use crate::Stage;
use crate::options::Options;

/// Items, and how they become batches of type `B`. Cloning is cheap and shares the items.
pub struct DataLoader<B> {
    pub(crate) erased: Loader,
    batch: PhantomData<fn() -> B>,
}

impl<B> DataLoader<B> {
    pub(super) fn from_erased(erased: Loader) -> Self {
        Self { erased, batch: PhantomData }
    }

    /// Sets the items that each process takes at once. The default is 1, or the process's share of
    /// `global_batch_size`.
    pub fn batch_size(mut self, items: usize) -> Self {
        self.erased.batch_size = Some(items);
        self
    }

    /// Visits the items in a new seeded order each epoch.
    pub fn shuffle(self) -> Self {
        self.order(Shuffled)
    }

    /// Visits the items in an order of your own.
    pub fn order(mut self, order: impl Order) -> Self {
        self.erased.order = Some(Arc::new(order));
        self
    }

    /// Leaves out the epoch's last batch if it is short.
    pub fn drop_last(mut self, drop: bool) -> Self {
        self.erased.drop_last = drop;
        self
    }

    /// Loads and collates ahead on this many threads. The batches are the same for any number.
    pub fn num_workers(mut self, threads: usize) -> Self {
        self.erased.workers = threads;
        self
    }

    /// Names the loader. When a stage has several, each one's metrics end in `/name`; the default
    /// name is its index.
    pub fn named(mut self, name: &str) -> Self {
        self.erased.name = name.to_owned();
        self
    }
}

impl<B> Clone for DataLoader<B> {
    fn clone(&self) -> Self {
        Self::from_erased(self.erased.clone())
    }
}

pub(crate) type AnyBatch = Box<dyn Any + Send>;
pub(super) type Opener = Arc<dyn Fn(Cursor) -> Result<Items<Key>> + Send + Sync>;
/// Loads and collates some items, given the epoch's seed.
pub(super) type Load = Arc<dyn Fn(&[ItemRef], u64, &Device) -> Result<Loaded> + Send + Sync>;

pub(super) struct Loaded {
    /// There is none if every item was skipped.
    pub(super) batch: Option<AnyBatch>,
    /// The position of each corrupt item that was left out, and what is wrong with it.
    pub(super) skipped: Vec<(u64, anyhow::Error)>,
}

/// A [`DataLoader`] without its types.
#[derive(Clone)]
pub(crate) struct Loader {
    pub(crate) name: String,
    pub(super) extent: Extent,
    pub(super) load: Load,
    pub(super) order: Option<Arc<dyn Order>>,
    pub(super) batch_size: Option<usize>,
    pub(super) drop_last: bool,
    pub(super) workers: usize,
    pub(crate) fingerprint: Option<String>,
    pub(crate) skips_corrupt: bool,
}

#[derive(Clone)]
pub(super) enum Extent {
    Indexed { len: usize },
    Stream { partitions: usize, open: Opener },
}

impl Loader {
    pub(super) fn new(extent: Extent, load: Load) -> Self {
        Self {
            name: String::new(),
            extent,
            load,
            order: None,
            batch_size: None,
            drop_last: false,
            workers: 0,
            fingerprint: None,
            skips_corrupt: false,
        }
    }

    /// The same items in their stored order, if the options ask to overfit this stage.
    pub(super) fn for_stage(mut self, options: &Options, stage: Stage) -> Self {
        self.order.take_if(|_| options.overfits(stage));
        self
    }

    /// The number of positions in an epoch, unless this is a stream.
    pub(super) fn epoch_length(&self) -> Option<usize> {
        match self.extent {
            Extent::Indexed { len } => Some(self.order.as_ref().map_or(len, |order| order.epoch_length(len))),
            Extent::Stream { .. } => None,
        }
    }

    /// What tells these items from others.
    pub(crate) fn describe(&self) -> String {
        let fingerprint = self.fingerprint.iter().map(|fingerprint| format!(" ({fingerprint})"));
        self.size().to_string() + &String::from_iter(fingerprint)
    }

    pub(crate) fn size(&self) -> DataSize {
        match self.extent {
            Extent::Indexed { len } => {
                DataSize::Dataset { items: len, drawn: self.order.as_ref().and(self.epoch_length()) }
            }
            Extent::Stream { partitions, .. } => DataSize::Stream { partitions },
        }
    }
}

/// What must stay the same for a position in an epoch to keep its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DataSize {
    /// `drawn` is an epoch's length, unless the items come in their stored order.
    Dataset {
        items: usize,
        drawn: Option<usize>,
    },
    Stream {
        partitions: usize,
    },
}

impl fmt::Display for DataSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dataset { items, drawn: None } => write!(f, "{items} items in their own order"),
            Self::Dataset { items, drawn: Some(drawn) } => {
                write!(f, "{items} items, {drawn} drawn in an epoch")
            }
            Self::Stream { partitions } => write!(f, "a stream in {partitions} partitions"),
        }
    }
}

/// One item of an epoch that has yet to be loaded.
#[derive(Clone)]
pub(super) struct ItemRef {
    pub(super) position: u64,
    pub(super) key: Key,
}

#[derive(Clone)]
pub(super) enum Key {
    Index(usize),
    /// A stream's item, which cannot be read a second time.
    Read(Arc<dyn Any + Send + Sync>, Option<Bookmark>),
}

impl fmt::Display for ItemRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key {
            Key::Index(index) => write!(f, "item {index} (position {} of the epoch)", self.position),
            Key::Read(..) => write!(f, "the item at position {} of the epoch", self.position),
        }
    }
}
