//! A model as a sequence of stages, which the `pipeline` strategy spreads over devices.
//!
//! [`Task::configure_stages`](crate::Task::configure_stages) describes the forward pass, and the steps
//! call [`Step::run_stages`](crate::Step::run_stages) for its result. Under any other strategy the
//! stages simply run one after another.
//!
//! ```
//! use burn::nn::Linear;
//! use burn::prelude::*;
//! use fulmen_core::pipeline::Stages;
//!
//! #[derive(Module, Debug)]
//! struct Net {
//!     stem: Linear,
//!     body: Linear,
//!     head: Linear,
//! }
//!
//! fn stages() -> Stages<Net, Tensor<2>> {
//!     Stages::with_input(|batch: &Tensor<2>, dtype| batch.clone().cast(dtype))
//!         .stage("stem", |net: &Net, x| Ok(net.stem.forward(x)))
//!         // The stem's output also goes around the body.
//!         .stage("body", |net, x| Ok((net.body.forward(x.clone()).tanh(), x)))
//!         .stage("head", |net, (x, skip)| Ok(net.head.forward(x + skip)))
//!         .build()
//! }
//! ```

mod balance;
mod carry;
mod placement;
mod schedule;
mod stages;

pub(crate) use carry::Activations;
pub use carry::{Border, Carry};
pub(crate) use placement::Placement;
pub(crate) use schedule::{Action, one_forward_one_backward};
pub(crate) use stages::AnyStages;
pub use stages::{Stages, StagesBuilder};
