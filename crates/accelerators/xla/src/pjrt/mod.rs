//! A binding of PJRT, the C interface of XLA's plugins.
#![allow(unsafe_code)]

mod client;
mod options;
mod plugin;
mod profiler;
mod sys;
mod topology;

pub(crate) use client::{Buffer, Client, Event, Executable, element_type};
pub(crate) use options::{Setting, Settings};
pub use plugin::Plugin;
pub(crate) use profiler::Profiler;
pub use topology::{Footprint, Topology};
