//! The description of a collective call, which goes with every message so that ranks notice when they diverge.

use std::fmt;

use crate::transport::Header;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Collective {
    Start,
    Barrier,
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllGatherBytes,
    Agreement,
}

impl Collective {
    const ALL: [Self; 8] = [
        Self::Start,
        Self::Barrier,
        Self::AllReduce,
        Self::ReduceScatter,
        Self::AllGather,
        Self::Broadcast,
        Self::AllGatherBytes,
        Self::Agreement,
    ];

    pub(super) fn call(self, len: usize) -> Call {
        Call { collective: self, root: 0, len }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    collective: Collective,
    root: usize,
    /// The length of the caller's whole buffer, in its elements.
    pub(super) len: usize,
}

impl Call {
    pub(super) fn broadcast(root: usize, len: usize) -> Self {
        Self { collective: Collective::Broadcast, root, len }
    }

    pub(super) fn matches(self, other: Self) -> bool {
        use Collective::{AllGather, AllReduce, ReduceScatter};
        let lengths_may_differ = !matches!(self.collective, AllReduce | ReduceScatter | AllGather);
        self.collective == other.collective
            && self.root == other.root
            && (lengths_may_differ || self.len == other.len)
    }

    pub(super) fn encode(self) -> Header {
        [(self.root as u64) << 8 | self.collective as u64, self.len as u64]
    }

    pub(super) fn decode([kind, len]: Header) -> Self {
        let collective = Collective::ALL[kind as usize % Collective::ALL.len()];
        Self { collective, root: (kind >> 8) as usize, len: len as usize }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { root, len, .. } = self;
        match self.collective {
            Collective::Start => write!(f, "Job::start"),
            Collective::Barrier => write!(f, "barrier"),
            Collective::AllReduce => write!(f, "all_reduce of {len} values"),
            Collective::ReduceScatter => write!(f, "reduce_scatter of {len} values"),
            Collective::AllGather => write!(f, "all_gather of {len} values"),
            Collective::Broadcast => write!(f, "broadcast from rank {root}"),
            Collective::AllGatherBytes => write!(f, "all_gather_bytes"),
            Collective::Agreement => write!(f, "require_agreement"),
        }
    }
}
