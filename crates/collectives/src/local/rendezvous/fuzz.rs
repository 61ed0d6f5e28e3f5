//! Rank 0's listener under odd and damaged greetings. `cargo xtask fuzz` runs this for minutes.

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use super::*;
use crate::local::segment::Segment;

const SHAPE: Shape = Shape { nodes: 2, per_node: 2 };
const ODD_VALUES: &[&str] =
    &["0", "1", "3", "4", "-1", "1.5", "4294967296", "18446744073709551615", "1e999", "null", "[]", "\"\""];

fn number_in(variable: &str, default: u32) -> u32 {
    std::env::var(variable).map_or(default, |number| number.parse().expect(variable))
}

/// Most have the right proof, since nothing else is read without it.
fn greetings() -> impl Strategy<Value = Vec<u8>> {
    let mostly = |usual: &'static [&'static str]| prop_oneof![5 => select(usual), 1 => select(ODD_VALUES)];
    let fields =
        (mostly(&["\"proof\""]), mostly(&["1", "2", "3"]), mostly(&["2"]), mostly(&["2"]), mostly(&["true"]));
    let damage = prop::option::weighted(0.3, (any::<Index>(), 0..4_usize, any::<[u8; 2]>(), 0..3_usize));
    (fields, damage).prop_map(|((proof, rank, nodes, per_node, spawned), damage)| {
        let shape = format!(r#"{{"nodes":{nodes},"per_node":{per_node}}}"#);
        let mut packet =
            format!(r#"{{"proof":{proof},"rank":{rank},"shape":{shape},"spawned":{spawned}}}"#).into_bytes();
        if let Some((place, removed, bytes, inserted)) = damage {
            let start = place.index(packet.len() - removed);
            packet.splice(start..start + removed, bytes[..inserted].to_vec());
        }
        packet
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: number_in("FULMEN_FUZZ_CASES", 300),
        rng_seed: RngSeed::Fixed(number_in("FULMEN_FUZZ_SEED", 0).into()),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_a_true_greeting_gets_the_memory(packets in prop::collection::vec(greetings(), 1..8)) {
        let (segment, memory) = Segment::create(0, SHAPE.size()).unwrap();
        let secret = format!("fuzz {}", std::process::id());
        let mut listener = Listener::bind(&secret, SHAPE, Hosts::One, memory).unwrap();
        listener.proof = "proof".to_owned();
        let mut absent = vec![1, 2, 3];
        for packet in packets {
            let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
            let admitted = listener.answer(ours, &packet, segment.state()).map(|link| link.rank);

            let said: serde_json::Value = serde_json::from_slice(&packet).unwrap_or_default();
            let fits = said["proof"] == "proof"
                && said["shape"] == serde_json::json!(SHAPE)
                && said["spawned"].is_boolean();
            let expected = absent.iter().copied().find(|&rank| fits && said["rank"] == rank);
            absent.retain(|&rank| Some(rank) != expected);
            prop_assert_eq!(admitted, expected);
            prop_assert_eq!(receive_reply(&theirs).unwrap().1.is_some(), expected.is_some());
            prop_assert_eq!(listener.is_open(), !absent.is_empty());
        }
    }
}
