//! What Fulmen's own crates share. It is no part of the API and may change in any release, which is why
//! those crates depend on one exact version of each other.

mod allocator;
mod labels;
mod runs;

pub use allocator::Allocator;
pub use labels::{callback_key, is_admitting, label_checkpoint, labelled_checkpoints};
pub use runs::{config_of_run, has_checkpoints};

pub use crate::__refuse as refuse;
pub use crate::bucket::local_copy;
pub use crate::checkpoint::{check_weights_name, checkpoint_exists, run_around};
pub use crate::comm::{Elastic, Group, ReduceBucket, Roster, TensorCollectives, with_interconnect};
pub use crate::engine::{
    GradientSums, GradientSync, Prefetcher, RankState, Sharding, SyncContext, WeightedSum,
};
pub use crate::error::guard;
pub use crate::fs::{WholeFile, is_address, is_link, is_pipe, leads_to, open_any, require_local};
pub use crate::model::Part;
pub use crate::requests::Label;
pub use crate::seed::shuffle;
pub use crate::suggest::suggest;
pub use crate::update_kernels::{Clip, FusedRule, MultiTensor, SgdSettings, Update, UpdateKernels, Updated};
pub use crate::weights::gathered_values;
