//! The time of each kernel that a plugin runs on a GPU.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use fulmen_fused::KernelTime;
use prost::Message;

use crate::pjrt::{Plugin, Profiler};
use crate::plugins::plugin_path;

/// A profile that is being taken. A process has one at a time.
pub struct Profile(Profiler);

impl Profile {
    /// On the plugin of [`Xla::from_env`](crate::Xla::from_env). It needs CUPTI.
    pub fn start() -> Result<Self> {
        let options = ProfileOptions { device_tracer_level: 1, version: 1 };
        Ok(Self(Profiler::start(Plugin::load(&plugin_path()?)?, &options.encode_to_vec())?))
    }

    /// Each kernel's launches. The device must have finished them.
    pub fn finish(self) -> Result<Vec<KernelTime>> {
        kernels_in(&self.0.stop()?)
    }
}

fn kernels_in(space: &[u8]) -> Result<Vec<KernelTime>> {
    // Older plugins end the message with a zero.
    let space = Space::decode(space).or_else(|_| Space::decode(&space[..space.len() - 1]))?;
    let mut kernels = BTreeMap::<_, (usize, Duration)>::new();
    for plane in space.planes.iter().filter(|plane| plane.name.starts_with("/device:")) {
        // Other lines sum up the streams' events by module and by operation.
        for event in
            plane.lines.iter().filter(|line| line.name.starts_with("Stream")).flat_map(|line| &line.events)
        {
            let name = plane.event_metadata.get(&event.metadata_id).map_or("", |metadata| &metadata.name);
            // XLA numbers the kernels of one kind.
            let (launches, time) = kernels
                .entry(name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_'))
                .or_default();
            (*launches, *time) = (*launches + 1, *time + Duration::from_nanos(event.duration_ps / 1000));
        }
    }
    Ok(kernels
        .into_iter()
        .map(|(name, (launches, time))| KernelTime { name: name.to_owned(), launches, time })
        .collect())
}

#[derive(Message)]
struct ProfileOptions {
    #[prost(uint32, tag = "3")]
    device_tracer_level: u32,
    #[prost(uint32, tag = "5")]
    version: u32,
}

/// The parts of TensorFlow's `XSpace` that are read.
#[derive(Message)]
struct Space {
    #[prost(message, repeated, tag = "1")]
    planes: Vec<Plane>,
}

#[derive(Message)]
struct Plane {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "3")]
    lines: Vec<Line>,
    #[prost(btree_map = "int64, message", tag = "4")]
    event_metadata: BTreeMap<i64, EventMetadata>,
}

#[derive(Message)]
struct Line {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "4")]
    events: Vec<Event>,
}

#[derive(Message)]
struct Event {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(uint64, tag = "3")]
    duration_ps: u64,
}

#[derive(Message, PartialEq)]
struct EventMetadata {
    #[prost(string, tag = "2")]
    name: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_streams_of_devices_count_and_numbered_kernels_count_together() {
        let event = |metadata_id| Event { metadata_id, duration_ps: 2_000_000 };
        let line = |name: &str| Line { name: name.to_owned(), events: [1, 2, 3].map(event).into() };
        let names = [(1, "loop_fusion_7"), (2, "loop_fusion"), (3, "gemm")];
        let plane = |name: &str| Plane {
            name: name.to_owned(),
            lines: vec![line("Stream #13(Compute)"), line("XLA Ops")],
            event_metadata: names.map(|(id, name)| (id, EventMetadata { name: name.to_owned() })).into(),
        };
        let space = Space { planes: vec![plane("/device:GPU:0"), plane("/host:CPU")] }.encode_to_vec();
        for space in [space.clone(), [space, vec![0]].concat()] {
            let kernels =
                kernels_in(&space).unwrap().into_iter().map(|it| (it.name, it.launches, it.time.as_micros()));
            assert!(kernels.eq([("gemm".to_owned(), 1, 2), ("loop_fusion".to_owned(), 2, 4)]));
        }
    }
}
