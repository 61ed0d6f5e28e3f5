//! Process groups, launchers and cluster detection.
//!
//! A [`Job`] is one program running as several processes, its *ranks*. [`Job::start`] joins the ranks that a
//! launcher made (see [`Cluster`]), or else makes them by running this program again. The ranks then meet in
//! the collectives of a [`Group`].
//!
//! ```no_run
//! use fulmen_collectives::{Job, JobSpec};
//!
//! let mut job = Job::start(JobSpec::new(1, 4))?;
//! let group = job.group();
//! let mut values = [group.rank() as f32];
//! group.all_reduce(&mut values)?;
//! assert_eq!(values, [6.0]);
//! job.close()?;
//! # Ok::<(), fulmen_collectives::Error>(())
//! ```
//!
//! Sums run in rank order, so they are bit-identical on every rank and every transport. No collective hangs:
//! a rank that dies, leaves, aborts or calls something else gives the others an [`Error`] that names it.
//!
//! Ranks on one host share memory on Linux, and use loopback TCP on Windows and macOS. Ranks on several hosts need
//! the cargo feature `gloo`, or `mpi`.

mod cluster;
mod connect;
mod error;
mod exit;
mod group;
mod history;
#[doc(hidden)]
pub mod internal;
mod job;
mod launcher;
#[cfg(target_os = "linux")]
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod network;
mod parent;
#[cfg(feature = "gloo")]
mod ring;
mod shape;
mod spawn;
mod stopwatch;
mod transport;

pub use cluster::{Cluster, SlurmJob};
pub use error::{Error, Result};
pub use group::Group;
pub use job::{Job, JobSpec};
pub use launcher::Launcher;
