//! What Fulmen's own crates share. It is no part of the API and may change in any release, which is why
//! those crates depend on one exact version of each other.

mod allocator;
mod labels;
mod runs;
mod suggest;
mod whole_file;

pub use allocator::Allocator;
pub use labels::{Label, callback_key, label_checkpoint, labelled_checkpoints};
pub use runs::{config_of_run, has_checkpoints, run_around};
pub use suggest::suggest;
pub use whole_file::WholeFile;

pub use crate::__refuse as refuse;
pub use crate::checkpoint::store::check_weights_name;

/// Returns an [`Error::Config`](crate::Error::Config) with a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! __refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Config(format!($($message)*)).into())
    };
}
