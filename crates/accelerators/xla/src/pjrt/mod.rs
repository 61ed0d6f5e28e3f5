//! A binding of PJRT, the C interface of XLA's plugins.
#![allow(unsafe_code)]

mod client;
mod options;
mod plugin;
mod sys;
mod topology;

pub(crate) use client::{Buffer, Client, Event, Executable, element_type};
pub use plugin::Plugin;
pub use topology::{Footprint, Topology};
