//! The description of a collective call, which goes with every message so that ranks notice when they diverge.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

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
    Admit,
    Cancel,
}

impl Collective {
    const ALL: [Self; 10] = [
        Self::Start,
        Self::Barrier,
        Self::AllReduce,
        Self::ReduceScatter,
        Self::AllGather,
        Self::Broadcast,
        Self::AllGatherBytes,
        Self::Agreement,
        Self::Admit,
        Self::Cancel,
    ];

    pub(super) fn call(self, len: usize) -> Call {
        Call { collective: self, detail: 0, len }
    }

    /// For buffers with these ranks and lengths. Gloo ends a process that is sent more than it expects.
    pub(super) fn call_in_parts(self, lengths: impl Iterator<Item = (usize, usize)>) -> Call {
        let (mut hasher, mut len) = (DefaultHasher::new(), 0);
        for buffer in lengths.filter(|&(_, length)| length > 0) {
            buffer.hash(&mut hasher);
            len += buffer.1;
        }
        Call { collective: self, detail: usize::from(hasher.finish() as u16) + 1, len }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) collective: Collective,
    /// The root of a broadcast, or a checksum of how the parts are cut.
    detail: usize,
    /// The length of the caller's whole buffer, in its elements.
    pub(super) len: usize,
}

impl Call {
    pub(super) fn broadcast(root: usize, len: usize) -> Self {
        Self { collective: Collective::Broadcast, detail: root, len }
    }

    pub(super) fn matches(self, other: Self) -> bool {
        use Collective::{AllGather, AllReduce, ReduceScatter};
        let lengths_may_differ = !matches!(self.collective, AllReduce | ReduceScatter | AllGather);
        self.collective == other.collective
            && self.detail == other.detail
            && (lengths_may_differ || self.len == other.len)
    }

    pub(super) fn encode(self) -> Header {
        [(self.detail as u64) << 8 | self.collective as u64, self.len as u64]
    }

    pub(super) fn decode([kind, len]: Header) -> Self {
        let collective = Collective::ALL[usize::from(kind as u8) % Collective::ALL.len()];
        Self { collective, detail: (kind >> 8) as usize, len: len as usize }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { detail, len, .. } = self;
        match self.collective {
            Collective::ReduceScatter if *detail > 0 => {
                write!(f, "reduce_scatter of {len} values, cut as #{detail}")
            }
            Collective::AllGather if *detail > 0 => write!(f, "all_gather of {len} values, cut as #{detail}"),
            Collective::Start => write!(f, "Job::start"),
            Collective::Barrier => write!(f, "barrier"),
            Collective::AllReduce => write!(f, "all_reduce of {len} values"),
            Collective::ReduceScatter => write!(f, "reduce_scatter of {len} values"),
            Collective::AllGather => write!(f, "all_gather of {len} values"),
            Collective::Broadcast => write!(f, "broadcast from rank {detail}"),
            Collective::AllGatherBytes => write!(f, "all_gather_bytes"),
            Collective::Agreement => write!(f, "require_agreement"),
            Collective::Admit => write!(f, "the admission of new ranks"),
            Collective::Cancel => write!(f, "the end of a failed run"),
        }
    }
}
