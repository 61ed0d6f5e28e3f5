//! The messages between a rank and the hub. Each is a length of four bytes, and then a value in postcard.

use std::{
    io::{self, Read, Write},
    mem,
    net::IpAddr,
    time::Duration,
};

use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use sha2::Sha256;

use crate::{
    shape::Shape,
    transport::{Failure, Header, View},
};

/// Names the protocol and its version.
pub(super) const GREETING: [u8; 8] = *b"fulmen/2";

/// The longest message from a peer that has not yet proved that it belongs to the job.
pub(super) const LONGEST_HELLO: usize = 4096;
const LONGEST_PAYLOAD: usize = 1 << 20;
pub(super) const LONGEST_REPORT: usize = LONGEST_PAYLOAD + LONGEST_HELLO;
const ALL_PAYLOADS: usize = 16 << 20;
pub(super) const LONGEST_NOTICE: usize = 2 * ALL_PAYLOADS;
/// The least and the most that one read asks for.
const READ_BYTES: (usize, usize) = (16 << 10, 256 << 10);

/// The most bytes that each of so many ranks may send in a round.
pub(super) fn capacity(ranks: usize) -> usize {
    (ALL_PAYLOADS / ranks).min(LONGEST_PAYLOAD).next_multiple_of(64)
}

/// The same for each of the messages that a rank sends to single ranks, and which travel to the hub as one.
pub(super) fn capacity_to_each(ranks: usize) -> usize {
    // Longer ones leave the cache, and cost fresh pages at each copy.
    (LONGEST_PAYLOAD / ranks / 64 * 64).min(128 << 10)
}

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

/// The hub speaks first, so that a rank sends nothing to another service that has the port.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub(super) greeting: [u8; 8],
    pub(super) nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) proof: Proof,
    /// The rank's challenge to the hub.
    pub(super) nonce: Nonce,
    pub(super) purpose: Purpose,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Purpose {
    Join {
        slot: usize,
        shape: Shape,
        min_ranks: Option<usize>,
        is_spawned: bool,
    },
    /// The process has failed before it could join. It may not know how many ranks a node has.
    Report {
        node: usize,
        local_rank: usize,
        cause: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Welcome(Welcome),
    Taken,
    Refused(String),
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// A rank that is not in it has come late, and waits to be admitted.
    pub(super) view: View,
    /// The hub's end of this connection.
    pub(super) hub_address: IpAddr,
    pub(super) heartbeat_timeout: Duration,
    /// Tensors go in the rounds.
    pub(super) is_portable: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) header: Header,
    pub(super) payload: ByteBuf,
    /// On the way to the hub, a payload for each rank in place of the one for all.
    pub(super) to_each: Vec<ByteBuf>,
}

impl Message {
    /// What `rank` gets of it.
    pub(super) fn take_for(&mut self, rank: usize) -> Self {
        let payload = self.to_each.get_mut(rank).map_or_else(|| self.payload.clone(), mem::take);
        Self { header: self.header, payload, to_each: Vec::new() }
    }
}

/// From a rank to the hub. One that has a generation is void once the view has changed.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Heartbeat,
    /// A round in which all ranks `admit` ends in a new view.
    Round {
        generation: u64,
        message: Message,
        admits: bool,
    },
    /// The round has timed out.
    Overdue {
        generation: u64,
    },
    /// The connection to the neighbour at `slot` has failed, by the fault of `blamed`, which is one of the two.
    Suspect {
        generation: u64,
        slot: usize,
        blamed: usize,
        cause: String,
    },
    /// A process that this rank spawned has ended.
    Ended {
        slot: usize,
        is_success: bool,
        cause: String,
    },
    Failed(Failure),
    /// A rank that has come late can be admitted now.
    Ready,
    AdmitNoMore,
    Leave,
}

/// From the hub to a rank. All ranks get the same rounds and views in the same order.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    Heartbeat,
    Round(Round),
    View(View),
    Missing(Vec<usize>),
    Left(usize),
    Failed(Failure),
}

/// Every rank's message, in rank order.
#[derive(Serialize, Deserialize)]
pub(super) enum Round {
    Plain(Vec<Message>),
    /// The hub sends `n` messages to `n` ranks. Short ones are nearly equal, so in a large job they shrink well.
    Deflated(ByteBuf),
}

impl Round {
    pub(super) fn pack(messages: Vec<Message>) -> Self {
        if messages.len() < 16 || messages.iter().any(|message| message.payload.len() > 16 << 10) {
            return Self::Plain(messages);
        }
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
        let deflated = encoder.write_all(&encode(&messages)).and_then(|()| encoder.finish());
        Self::Deflated(deflated.expect("memory takes any write").into())
    }

    pub(super) fn unpack(self) -> io::Result<Vec<Message>> {
        match self {
            Self::Plain(messages) => Ok(messages),
            Self::Deflated(bytes) => {
                let mut inflated = Vec::new();
                DeflateDecoder::new(&bytes[..]).take(LONGEST_NOTICE as u64).read_to_end(&mut inflated)?;
                decode(&inflated)
            }
        }
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("a message is plain data")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

pub(super) fn frame(value: &impl Serialize) -> Vec<u8> {
    let body = encode(value);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// The bytes that have arrived on a connection, and are no whole message yet.
#[derive(Default)]
pub(super) struct Inbox(Vec<u8>);

impl Inbox {
    /// Reads until it has a message. An error that only says to try again loses nothing.
    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        mut from: impl Read,
        limit: usize,
    ) -> io::Result<T> {
        loop {
            let mut wanted = READ_BYTES.0;
            if let Some((len, rest)) = self.0.split_first_chunk() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > limit {
                    let cause = format!("a message of {len} bytes is above the limit of {limit}");
                    return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
                }
                if let Some(message) = rest.get(..len).map(decode) {
                    self.0.drain(..size_of::<u32>() + len);
                    return message;
                }
                wanted = (len - rest.len()).clamp(READ_BYTES.0, READ_BYTES.1);
            }
            let filled = self.0.len();
            self.0.resize(filled + wanted, 0);
            let outcome = from.read(&mut self.0[filled..]);
            self.0.truncate(filled + outcome.as_ref().map_or(0, |len| *len));
            match outcome {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

pub(super) fn is_pause(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted)
}

/// Each end proves that it knows the job's secret. The role keeps one end's proof from serving as the other's.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Rank,
    Hub,
}

impl Role {
    fn mac(self, secret: &str, nonce: &Nonce) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
        Mac::chain_update(mac, [self as u8]).chain_update(nonce)
    }

    pub(super) fn prove(self, secret: &str, nonce: &Nonce) -> Proof {
        self.mac(secret, nonce).finalize().into_bytes().into()
    }

    pub(super) fn has_proved(self, secret: &str, nonce: &Nonce, proof: &Proof) -> bool {
        self.mac(secret, nonce).verify_slice(proof).is_ok()
    }
}

pub(super) fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    Ok(nonce)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_similar_messages_of_1024_ranks_take_a_few_bytes_each() {
        let message = |rank: u32| {
            let payload = [&[0xf5; 400][..], &rank.wrapping_mul(0x9e37_79b9).to_le_bytes()].concat();
            Message { header: [6, 404], payload: payload.into(), to_each: Vec::new() }
        };
        let round = Round::pack((0..1024).map(message).collect());
        assert!(encode(&round).len() < 1024 * 16, "{}", encode(&round).len());
        assert_eq!(round.unpack().unwrap()[1023].payload, message(1023).payload);
    }

    #[test]
    fn a_message_above_the_limit_is_refused_by_its_length_alone() {
        let error = Inbox::default().receive::<Hello>(&b"GET "[..], LONGEST_HELLO).err().unwrap();
        assert!(error.to_string().contains("above the limit of 4096"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn no_bytes_pass_for_a_rank(body in vec(any::<u8>(), 0..200)) {
            let framed = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
            let hello = Inbox::default().receive::<Hello>(&framed[..], LONGEST_HELLO);
            prop_assert!(!hello.is_ok_and(|hello| Role::Rank.has_proved("secret", &[0; 16], &hello.proof)));
        }
    }
}
