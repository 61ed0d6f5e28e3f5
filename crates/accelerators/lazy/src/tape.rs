//! What one device has been asked to do and has not done yet.

use std::collections::{BTreeMap, VecDeque};

use burn_ir::{AllReduceOpIr, FloatOperationIr, NumericOperationIr, OperationIr, TensorId, TensorIr};
use burn_std::id::StreamId;

use crate::pass::Item;

#[derive(Default)]
pub(crate) struct Tape {
    pub(crate) entries: VecDeque<Entry>,
    pub(crate) is_updating: bool,
    pub(crate) generator: Generator,
    /// What `ops::jit` is recording, which does not run. burn's server handles an operation on the stream that
    /// issued it, which tells the function's operations from other threads'.
    traces: BTreeMap<StreamId, Vec<Item>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Generator {
    seed: u64,
    draws: u64,
}

#[expect(clippy::large_enum_variant, reason = "nearly every entry is the large one")]
pub(crate) enum Entry {
    Compute(Recorded),
    /// A copy of another device's tensor, which may itself be waiting on that device's tape.
    Receive {
        source: TensorIr,
        copy: TensorId,
    },
    AllReduce(AllReduceOpIr),
}

pub(crate) struct Recorded {
    pub(crate) operation: OperationIr,
    pub(crate) key: Option<u64>,
    pub(crate) is_update: bool,
}

impl Tape {
    pub(crate) fn seed(&mut self, seed: u64) {
        self.generator = Generator { seed, draws: 0 };
    }

    pub(crate) fn record(&mut self, operation: OperationIr, draws: bool) {
        self.generator.draws += u64::from(draws);
        let key = draws.then(|| mix(self.generator.seed, self.generator.draws));
        self.entries.push_back(Entry::Compute(Recorded { operation, key, is_update: self.is_updating }));
    }

    /// burn sends a seed on no stream. It is the traced function's, since a step holds the generator.
    pub(crate) fn seed_or_trace(&mut self, seed: u64) {
        match self.traces.values_mut().next() {
            Some(items) => items.push(Item::OwnSeed(seed)),
            None => self.seed(seed),
        }
    }

    pub(crate) fn begin_trace(&mut self) {
        self.traces.insert(StreamId::current(), Vec::new());
    }

    pub(crate) fn is_tracing(&self) -> bool {
        !self.traces.is_empty() && self.traces.contains_key(&StreamId::current())
    }

    pub(crate) fn trace(&mut self, item: Item) {
        self.traces.entry(StreamId::current()).and_modify(|items| items.push(item));
    }

    pub(crate) fn end_trace(&mut self) -> Vec<Item> {
        self.traces.remove(&StreamId::current()).unwrap_or_default()
    }

    /// The sums that are next in line.
    pub(crate) fn leading_sums(&self) -> impl Iterator<Item = &AllReduceOpIr> {
        self.entries
            .iter()
            .map_while(|entry| if let Entry::AllReduce(sum) = entry { Some(sum) } else { None })
    }
}

/// Whether `operation` makes a random tensor.
pub fn is_random(operation: &OperationIr) -> bool {
    matches!(
        operation,
        OperationIr::Float(_, FloatOperationIr::Random(_))
            | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(_))
    )
}

/// The number at `position` in SplitMix64's sequence from `seed`. Resumed runs rely on it staying the same.
#[inline]
pub fn mix(seed: u64, position: u64) -> u64 {
    let bits = seed.wrapping_add(position.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
