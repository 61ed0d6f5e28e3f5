//! Tests with real processes.

mod cluster;
#[cfg(all(feature = "gloo", target_os = "linux"))]
mod elastic;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod harness;
#[cfg(target_os = "linux")]
mod launchers;
mod lifecycle;
#[cfg(all(feature = "gloo", target_os = "linux"))]
mod network;
#[cfg(target_os = "linux")]
mod rendezvous;
#[cfg(target_os = "linux")]
mod suspension;
mod transports;
