//! Tests with real processes.
#![cfg(target_os = "linux")]

mod cluster;
#[cfg(feature = "gloo")]
mod elastic;
mod harness;
mod launchers;
mod lifecycle;
#[cfg(feature = "gloo")]
mod network;
mod rendezvous;
mod suspension;
mod transports;
