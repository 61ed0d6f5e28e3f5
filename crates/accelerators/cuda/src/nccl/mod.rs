//! Collectives between NVIDIA GPUs. Only what touches burn or the driver needs the backend, so the rest is
//! tested on any machine.

mod api;
mod communicators;
#[cfg(feature = "backend")]
mod interconnect;
mod preflight;
mod watchdog;

#[cfg(feature = "backend")]
pub(crate) use interconnect::connect;
