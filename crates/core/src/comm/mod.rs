//! Communication between the ranks and devices of a job.
//!
//! A [`Mesh`] passes small host values between the ranks. A [`Group`] sums and gathers tensors, and decides
//! whether they travel through the host or through an [`Interconnect`].

mod backend;
mod group;
mod interconnect;
mod mesh;

pub(crate) use backend::Backend;
pub use backend::TensorCollectives;
pub(crate) use group::Axis;
pub use group::Group;
pub use interconnect::{Interconnect, Peers, with_interconnect};
pub(crate) use mesh::{Mesh, distributed};
