//! The trainer's behaviour, through the public API and with real threads, processes and files.

mod accelerators;
mod checkpoints;
mod data;
mod failures;
mod fuzz;
mod hooks;
mod interconnect;
mod memory;
mod metrics;
mod optimization;
mod options;
mod pipeline;
mod planning;
mod precision;
mod ranks;
mod resume;
mod soak;
mod support;
mod weights;
