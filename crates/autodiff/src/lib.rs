//! Fulmen's own nodes in burn's autodiff graph, which the trainer and the kernels share.
//!
//! Use [`recompute`] and [`recomputable`] as `fulmen::ops` exports them. The rest is no part of the API.
#![cfg_attr(
    not(feature = "flex"),
    allow(dead_code, unused_imports, reason = "there is no backend to record on")
)]

mod activations;
mod backends;
#[cfg(feature = "flex")]
mod clock;
mod erased;
mod gather;
mod intercept;
mod node;
mod recompute;
mod scope;

pub use activations::Activations;
pub use recompute::{recomputable, recompute};

/// What Fulmen's own crates use. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::backends::{can_record_on, free_abandoned_graphs};
    pub use crate::erased::{Erased, erase, flat, is_tracked, leaf, raise, reshape, typed};
    pub use crate::gather::{Exchange, gather, synchronize_batch_norm, synchronizes_batch_norm};
    pub use crate::intercept::{Intercept, Regather, Source, intercepts, regather};
    pub use crate::node::{backward_from, record_function, record_operation, record_unary};
    pub use crate::scope::{Delivery, Host, Replay, Tape, host, in_scope};
}
