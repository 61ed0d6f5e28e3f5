//! Fulmen's [`Trainer`], its loop, and the contracts that extend it.
//!
//! A [`Task`] says how to build a model and what one step computes. The trainer supplies the rest
//! through four contracts: an [`Accelerator`] opens devices, a [`Strategy`] groups them into processes
//! and connects those, a [`Callback`] reacts to hooks, and a [`Logger`] records.
//!
//! This crate names no backend. Most programs depend on `fulmen`, which adds the defaults; this crate
//! with `fulmen-cpu` is enough to train, starting from [`Trainer::on`].

mod accelerator;
mod bucket;
mod callback;
pub mod checkpoint;
mod codec;
mod comm;
mod companions;
mod context;
mod current_hook;
pub mod data;
mod engine;
mod error;
mod fs;
#[doc(hidden)]
pub mod internal;
pub mod logger;
mod media;
pub mod metrics;
mod model;
pub mod optim;
pub mod options;
mod overrides;
mod pattern;
pub mod pipeline;
mod plan;
mod precision;
mod predictions;
mod progress;
mod requests;
mod rng;
mod run;
mod seed;
mod span;
mod state;
mod step;
mod strategy;
mod suggest;
mod task;
mod timeline;
mod topology;
mod trainer;
mod update_kernels;
mod weights;

pub use accelerator::{Accelerator, Inventory, Processor, Work};
pub use callback::{Callback, Pass, StepReport};
pub use comm::{Interconnect, Peers};
pub use companions::Companions;
pub use context::Context;
pub use error::Error;
pub use logger::Logger;
pub use model::{Parameter, Tensors};
pub use optim::Optimization;
pub use plan::{Plan, Planner};
pub use predictions::Predictions;
pub use progress::{Progress, Stage, StopReason};
pub use rand;
pub use run::{Fit, Fitted};
pub use seed::HostRng;
pub use span::{Bound, Span};
pub use state::State;
pub use step::{Gathered, Logged, Loss, Step, Value};
pub use strategy::{Single, Strategy};
pub use task::{Predict, Task, Updates};
pub use timeline::{Activity, Timing};
pub use topology::{Division, Place, Seat, Topology};
pub use trainer::{Catalog, Trainer, TrainerBuilder, Weights};
