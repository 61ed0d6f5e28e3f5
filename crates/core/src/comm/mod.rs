//! Communication between the ranks and devices of a job.
//!
//! A [`Mesh`] passes small host values between the ranks. A [`Group`] sums and gathers tensors, and decides
//! whether they travel through the host or through an [`Interconnect`]. The [`Coordinator`] orders the
//! collectives that steps and hooks ask for on their own.

mod backend;
mod coordinator;
mod elastic;
mod group;
mod interconnect;
mod meeting;
mod mesh;
mod protocol;
mod world;

pub use backend::TensorCollectives;
pub(crate) use backend::{Backend, distributed};
pub(crate) use coordinator::{Coordinator, Fetch};
pub use elastic::{Elastic, Roster};
pub(crate) use group::Axis;
pub use group::Group;
pub use interconnect::{Interconnect, Peers, with_interconnect};
pub(crate) use meeting::Meeting;
pub(crate) use mesh::Mesh;
pub(crate) use protocol::BlockKey;
pub use protocol::ReduceBucket;
