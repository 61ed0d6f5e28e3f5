//! Fulmen's [`Trainer`], its loop, and the contracts that extend it.
//!
//! A [`Task`] says how to build a model and what one step computes. The trainer supplies the rest
//! through four contracts: an [`Accelerator`] opens devices, a [`Strategy`] decides where the slices
//! of a batch run and how their sums meet, a [`Callback`] reacts to hooks, and a [`Logger`] records.
//!
//! This crate names no backend. Most programs depend on `fulmen`, which adds the defaults; this crate
//! with `fulmen-cpu` is enough to train, starting from [`Trainer::on`].

mod accelerator;
mod callback;
mod calling;
pub mod checkpoint;
mod codec;
mod context;
pub mod data;
mod error;
mod interconnect;
#[doc(hidden)]
pub mod internal;
pub mod logger;
pub mod metrics;
mod model;
pub mod optim;
pub mod options;
mod overrides;
pub mod pipeline;
mod plan;
mod precision;
mod progress;
mod requests;
mod run;
mod seed;
mod span;
mod state;
mod step;
mod strategy;
mod task;
mod timeline;
mod trainer;

pub use accelerator::{Accelerator, Inventory, Processor, Seat};
pub use callback::{Callback, Pass, Predictions, StepReport};
pub use context::Context;
pub use error::Error;
pub use interconnect::{Interconnect, Peers};
pub use logger::Logger;
pub use model::{Parameter, Tensors};
pub use optim::Optimization;
pub use plan::{Plan, Planner};
pub use progress::{Progress, Stage, StopReason};
pub use rand;
pub use run::{Fit, Fitted};
pub use seed::HostRng;
pub use span::{Bound, Span};
pub use state::State;
pub use step::{Logged, Loss, Step, Value};
pub use strategy::{Division, Place, Single, Strategy, Topology, Work};
pub use task::{Companions, Predict, Task};
pub use timeline::{Activity, Timing};
pub use trainer::{Catalog, Trainer, TrainerBuilder, Weights};
