//! Tests with real processes.
#![cfg(target_os = "linux")]

mod cluster;
mod harness;
mod launchers;
mod lifecycle;
mod rendezvous;
mod suspension;
mod transports;
