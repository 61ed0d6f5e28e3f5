//! From items to batches.
//!
//! An epoch is one order of the items, a pure function of the seed and the epoch. A step takes the
//! next run of that order and cuts it into micro-batches by position, before anything is loaded or collated.
//! So a run's place in its data is a single number, and it means the same on any hardware.
//!
//! ```
//! use burn::prelude::*;
//! use fulmen_core::data::{Data, Source};
//! use fulmen_core::rand::RngExt;
//!
//! let numbers = |range: std::ops::Range<u8>| Source::items(range.map(f32::from).collect());
//! let collate = |items: Vec<f32>, device: &Device| Tensor::<1>::from_floats(items.as_slice(), device);
//!
//! let train = numbers(0..100)
//!     .transform(|x, rng| Ok(x + rng.random_range(-0.1..0.1)))
//!     .collate(collate)
//!     .batch_size(8)
//!     .shuffle();
//! let data = Data::new().train(train).val(numbers(100..120).collate(collate));
//! ```

mod batch;
mod batching;
mod corrupt;
mod feed;
mod loader;
mod module;
mod order;
mod sampler;
mod source;
mod stream;
mod stream_reader;
mod subsets;
mod workers;

pub(crate) use batch::{LocalBatch, MicroBatch};
pub(crate) use batching::Batching;
pub(crate) use corrupt::SKIPPED_ITEMS;
pub(crate) use feed::{Feed, Share};
pub use loader::DataLoader;
pub(crate) use loader::{AnyBatch, DataSize, Loader};
pub(crate) use module::AnyData;
pub use module::{Data, DataModule};
pub use order::{Bucketed, Order, Weighted};
pub use source::Source;
pub(crate) use stream::Bookmarks;
pub use stream::{Bookmark, Cursor, Items, Stream};
