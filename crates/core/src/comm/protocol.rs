//! Lets ranks whose steps differ make the same collectives in the same order.
//!
//! In each exchange every rank sends one request. All see all requests, and so agree on what to do. A rank whose
//! request cannot be met yet sends it again, and meanwhile serves the others. What is summed with what depends only
//! on the ranks' requests, and never on their timing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use burn::tensor::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::world::World;
use super::{Backend, Group, distributed};
use crate::codec;
use crate::error::Result;
use crate::model::{Tensors, Variant};

/// Some sharded weights that are gathered together.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockKey {
    pub(crate) variant: Variant,
    pub(crate) block: usize,
}

pub(crate) type GatherBlock = Box<dyn Fn(BlockKey, &Group) -> Result<Vec<Tensor<1>>> + Send>;

/// Sums a bucket over the ranks, given each local device's gradients and the parameters that any rank has one for.
pub type ReduceBucket = Box<dyn Fn(Vec<Tensors>, &[usize], &Group) -> Result<Tensors> + Send>;

#[derive(Default, Serialize, Deserialize)]
pub(super) enum Request {
    /// Every rank's payload. A rank that asks for it has nothing more to add to any sum.
    #[default]
    AllGather,
    /// Waits until no rank has anything else to ask.
    Barrier,
    Fetch(BlockKey),
    /// Complete buckets, each with the parameters that have a gradient. One is summed once all ranks have offered it.
    Offer(Vec<(usize, Vec<usize>)>),
    /// The payloads of the ranks that ask for this in the same pass.
    Rows,
    /// The sum of the gradients of a pass's gather number `index`.
    Sum {
        index: usize,
        length: usize,
    },
}

#[derive(Default)]
pub(super) struct Call {
    pub(super) request: Request,
    /// Counts the rank's forward and backward passes since the last `AllGather`.
    pub(super) pass: u32,
    pub(super) payload: Vec<u8>,
    /// For each bucket of an `Offer`.
    pub(super) buckets: Vec<Vec<Tensors>>,
    pub(super) term: Option<Tensor<1>>,
}

#[derive(Default)]
pub(super) struct Answer {
    /// Empty for a rank that takes no part.
    pub(super) payloads: Vec<Vec<u8>>,
    pub(super) tensors: Vec<Tensor<1>>,
}

struct Message {
    pass: u32,
    request: Request,
    payload: Vec<u8>,
}

/// A bucket that some ranks have offered.
#[derive(Default)]
struct OpenBucket {
    ranks: BTreeSet<usize>,
    present: BTreeSet<usize>,
    own: Vec<Tensors>,
}

pub(super) struct Protocol {
    backend: Arc<dyn Backend>,
    world: Arc<World>,
    /// A group that does not come back here, and the device of its tensors.
    pub(super) devices: Option<(Group, Device)>,
    pub(super) gather_block: Option<GatherBlock>,
    pub(super) reduce_bucket: Option<ReduceBucket>,
    open: BTreeMap<usize, OpenBucket>,
    /// The sum of the buckets' results.
    pub(super) reduced: Option<Tensors>,
}

impl Protocol {
    pub(super) fn new(backend: Arc<dyn Backend>, world: Arc<World>) -> Self {
        let open = BTreeMap::new();
        Self { backend, world, devices: None, gather_block: None, reduce_bucket: None, open, reduced: None }
    }

    pub(super) fn forget_buckets(&mut self) {
        (self.open, self.reduced) = Default::default();
    }

    pub(super) fn make(
        &mut self,
        Call { request, pass, payload, buckets, mut term }: Call,
    ) -> Result<Answer> {
        let bytes = distributed(|| encode(pass, &request, payload))?;
        if let Request::Offer(offers) = &request {
            offers
                .iter()
                .zip(buckets)
                .for_each(|((index, _), own)| self.open.entry(*index).or_default().own = own);
        }
        loop {
            let all: Vec<_> =
                distributed(|| self.backend.all_gather(&bytes)?.into_iter().map(decode).collect())?;
            let tensors = self.serve_fetches(&all)?;
            self.reduce_complete_buckets(&all)?;
            let (in_step, sum) = self.serve_step(&all, &mut term)?;
            let payloads = |all: Vec<Message>, takes_part: &dyn Fn(usize) -> bool| {
                let of_rank =
                    |(rank, message): (_, Message)| if takes_part(rank) { message.payload } else { vec![] };
                Answer { payloads: all.into_iter().enumerate().map(of_rank).collect(), tensors: sum }
            };
            match request {
                Request::Fetch(_) | Request::Offer(_) => return Ok(Answer { tensors, ..Answer::default() }),
                Request::AllGather if all.iter().all(Message::is_done) => {
                    return Ok(payloads(all, &|_| true));
                }
                Request::Barrier if all.iter().all(Message::is_idle) => return Ok(Answer::default()),
                _ if in_step.contains(&self.world.rank()) => {
                    return Ok(payloads(all, &|rank| in_step.contains(&rank)));
                }
                _ => {}
            }
        }
    }

    /// Gathers every block that a rank wants, and returns this rank's.
    fn serve_fetches(&self, all: &[Message]) -> Result<Vec<Tensor<1>>> {
        let wanted =
            |message: &Message| if let Request::Fetch(key) = message.request { Some(key) } else { None };
        let (mut served, mut own) = (Vec::new(), Vec::new());
        for key in all.iter().filter_map(wanted) {
            if !served.contains(&key) {
                let gather = self.gather_block.as_ref().expect("all ranks have the same strategy");
                let block = gather(*served.push_mut(key), &self.devices().0)?;
                if wanted(&all[self.world.rank()]) == Some(key) {
                    own = block;
                }
            }
        }
        Ok(own)
    }

    fn reduce_complete_buckets(&mut self, all: &[Message]) -> Result<()> {
        for (rank, message) in all.iter().enumerate() {
            let Request::Offer(offers) = &message.request else { continue };
            for (index, present) in offers {
                let bucket = self.open.entry(*index).or_default();
                bucket.ranks.insert(rank);
                bucket.present.extend(present);
            }
        }
        let is_complete = |_: &usize, bucket: &mut OpenBucket| {
            all.iter().enumerate().all(|(rank, message)| message.is_done() || bucket.ranks.contains(&rank))
        };
        let complete: Vec<_> = self.open.extract_if(.., is_complete).collect();
        for (_, OpenBucket { present, own, .. }) in
            complete.into_iter().filter(|(_, it)| !it.present.is_empty())
        {
            let reduce = self.reduce_bucket.as_ref().expect("all ranks have the same strategy");
            let sum = reduce(own, &Vec::from_iter(present), &self.devices().0)?;
            match &mut self.reduced {
                Some(reduced) => reduced.add_all(sum),
                none => *none = Some(sum),
            }
        }
        Ok(())
    }

    /// Makes the earliest collective that a step waits for, once no other rank can still come to it. It returns the
    /// ranks that took part, and the result of a sum.
    fn serve_step(
        &self,
        all: &[Message],
        term: &mut Option<Tensor<1>>,
    ) -> Result<(Vec<usize>, Vec<Tensor<1>>)> {
        let first =
            all.iter().filter_map(|message| Some((message.turn()?, message))).min_by_key(|(turn, _)| *turn);
        let Some((turn, first)) = first.filter(|(_, first)| {
            all.iter().all(|other| other.is_idle() || other.turn().is_some() || other.pass > first.pass)
        }) else {
            return Ok(Default::default());
        };
        let ranks: Vec<_> = (0..all.len()).filter(|&rank| all[rank].turn() == Some(turn)).collect();
        let mut sum = Vec::new();
        if let Request::Sum { length, .. } = first.request {
            let (group, device) = self.devices();
            let own = term.take_if(|_| ranks.contains(&self.world.rank()));
            sum.push(
                own.map_or_else(
                    || Tensor::zeros([length], (device, DType::F32)),
                    |own| own.to_device(device),
                ),
            );
            group.all_reduce_list(&mut sum)?;
        }
        Ok((ranks, sum))
    }

    fn devices(&self) -> &(Group, Device) {
        self.devices.as_ref().expect("every rank's engine is built before any step")
    }
}

impl Message {
    fn is_done(&self) -> bool {
        matches!(self.request, Request::AllGather)
    }

    fn is_idle(&self) -> bool {
        matches!(self.request, Request::AllGather | Request::Barrier)
    }

    /// Orders the collectives within steps. A backward pass meets the gathers in reverse.
    fn turn(&self) -> Option<(u32, usize)> {
        match self.request {
            Request::Rows => Some((self.pass, 0)),
            Request::Sum { index, .. } => Some((self.pass, usize::MAX - index)),
            _ => None,
        }
    }
}

/// The payload, the request and the request's length. Most are an `AllGather`, which takes no bytes.
fn encode(pass: u32, request: &Request, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    let header =
        if let Request::AllGather = request { Vec::new() } else { codec::to_bytes(&(pass, request))? };
    bytes.extend(header.iter().chain(&(header.len() as u32).to_le_bytes()));
    Ok(bytes)
}

fn decode(mut payload: Vec<u8>) -> anyhow::Result<Message> {
    let parts = payload.split_last_chunk().and_then(|(rest, length)| {
        rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?)
    });
    let (body, header) = parts.context("the ranks are in different collectives")?;
    let (pass, request) = if header.is_empty() { Default::default() } else { codec::from_bytes(header)? };
    payload.truncate(body.len());
    Ok(Message { pass, request, payload })
}
