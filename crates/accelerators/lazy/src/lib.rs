//! A burn device that records its operations, and hands each step to an `Executor` as one `Graph`.
//!
//! burn's set of devices is closed, but one of them is a client of a server that can host any backend. A
//! `Machine` runs such a server inside the process, on loopback and behind a random token. Models, backward
//! passes and optimizers all reach it as plain operations.
//!
//! The crate is empty without its `backend` feature. The `tpu` and `ipu` features of `fulmen` turn that on.
#![cfg(feature = "backend")]

mod executor;
mod flex;
mod fused;
mod graph;
mod machine;
mod pass;
mod programs;
mod recompiles;
mod recorder;
mod router;
mod sender;
mod server;
mod store;
mod tape;
mod tracer;

pub use burn_ir as ir;
pub use executor::{Executor, OutOfMemory};
pub use flex::run_on_flex;
#[doc(hidden)]
pub use fused::FusedCall;
pub use graph::{Arguments, Graph, Node, name_of};
pub use machine::{LazyDevice, Machine};
#[doc(hidden)]
pub use tape::{is_random, mix};

/// A step looks up thousands of tensors, and their ids are no attacker's.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type HashSet<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;
