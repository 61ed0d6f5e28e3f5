//! A training framework for [burn]: you write a model and a step, and Fulmen supplies the loop,
//! devices, parallelism, checkpoints and logs.
//!
//! Implement [`Task`], describe the [`data`], and call [`Trainer::fit`]. [`cli`] turns that into a
//! program with a command line. The `quickstart` example is a whole program, and the repository's
//! `docs` folder is the manual.
//!
//! | Feature | Adds |
//! |---|---|
//! | `allocator` (on by default) | `ReusingAllocator` |
//! | `cuda`, `wgpu` | the GPU [`accelerators`] |
//! | `tpu`, `ipu` | the [`accelerators`] `tpu` and `xla`, and `ipu-sim` |
//! | `gloo`, `mpi` | ranks on several machines |
//! | `object-store` | runs in S3, GCS or Azure |
//! | `models` | pretrained models from Hugging Face, with their tokenizers |
//! | `parquet`, `images` | [`files`] in Parquet, and folders of images |
//! | `mlflow`, `wandb` | the loggers for MLflow and for Weights & Biases |

pub mod cli;
mod defaults;
pub mod files;

pub use defaults::{Standard, TrainerDefaults};
pub use fulmen_accelerators as accelerators;
pub use fulmen_callbacks as callbacks;
pub use fulmen_core::*;
pub use fulmen_kernels as kernels;
#[cfg(feature = "allocator")]
pub use fulmen_kernels::ReusingAllocator;
pub use fulmen_kernels::ops;
pub use fulmen_loggers as loggers;
#[cfg(feature = "models")]
pub use fulmen_models as models;
pub use fulmen_strategies as strategies;

/// What most programs need, burn's prelude included.
pub mod prelude {
    pub use anyhow::Result;
    pub use burn::prelude::*;
    pub use fulmen_core::data::{Data, DataLoader, DataModule, Source};
    pub use fulmen_core::pipeline::Stages;
    pub use fulmen_core::{
        Callback, Companions, Context, Loss, Optimization, Plan, Predict, Span, Step, StepReport, Task,
        Trainer,
    };

    pub use crate::TrainerDefaults;
}
