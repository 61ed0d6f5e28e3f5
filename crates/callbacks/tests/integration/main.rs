//! The callbacks, on real training runs.

mod accumulation;
mod early_stopping;
mod harness;
mod lambda;
mod model_checkpoint;
mod model_summary;
mod monitors;
mod prediction_writer;
mod profiler;
mod progress_bar;
mod rate_finder;
mod unfreezing;
mod weight_averaging;
