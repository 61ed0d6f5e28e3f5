//! The trainer's behaviour, through the public API and with real threads, processes and files.
#![cfg(unix)]

mod accelerators;
mod best;
mod buckets;
mod changes;
mod checkpoints;
mod corrupt_items;
mod data;
#[cfg(feature = "gloo")]
mod elastic;
mod endings;
mod failures;
mod file_systems;
mod folders;
mod fused_update;
mod fuzz;
mod hooks;
#[cfg(feature = "images")]
mod images;
mod interconnect;
mod invariance;
mod launchers;
mod local_sgd;
mod manual;
mod memory;
mod metrics;
mod micro_batches;
mod optimization;
mod options;
mod pipeline;
mod planning;
mod precision;
mod properties;
mod ranks;
mod recompute;
mod records;
mod resume;
mod skipped_updates;
mod soak;
mod stop_requests;
mod subsets;
mod support;
mod weights;
