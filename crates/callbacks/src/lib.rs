//! Checkpointing, early stopping, progress and other callbacks for Fulmen.
//!
//! Each is a [`Callback`](fulmen_core::Callback) to give to a trainer's builder, and to read back after
//! a run with [`Trainer::callback`](fulmen_core::Trainer::callback). They start afresh with each `fit`,
//! keep their state in checkpoints, decide alike on all ranks, and print and write on rank 0 alone. A
//! mistake in their settings is a configuration error when `fit` starts.

mod accumulation;
mod batch_size_finder;
mod device_stats;
mod early_stopping;
mod lambda;
mod learning_rate;
mod model_checkpoint;
mod model_summary;
mod monitoring;
mod prediction_writer;
mod profiler;
mod progress_bar;
mod rate_finder;
mod text;
mod throughput;
mod unfreezing;
mod weight_averaging;

pub use accumulation::GradientAccumulationScheduler;
pub use batch_size_finder::BatchSizeFinder;
pub use device_stats::DeviceStatsMonitor;
pub use early_stopping::EarlyStopping;
pub use lambda::LambdaCallback;
pub use learning_rate::LearningRateMonitor;
pub use model_checkpoint::{KeptCheckpoint, ModelCheckpoint};
pub use model_summary::ModelSummary;
pub use prediction_writer::PredictionWriter;
pub use profiler::Profiler;
pub use progress_bar::ProgressBar;
pub use rate_finder::{LearningRateFinder, LearningRateSweep, SweepPoint};
pub use throughput::Throughput;
pub use unfreezing::StagedUnfreezing;
pub use weight_averaging::WeightAveraging;
