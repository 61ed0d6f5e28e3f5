//! Loggers for Fulmen. Each continues its own record when a run resumes.
//!
//! | Logger | Writes |
//! |---|---|
//! | [`CsvLogger`] | `metrics.csv` |
//! | [`JsonLinesLogger`] | `metrics.jsonl` |
//! | [`TensorBoardLogger`] | `tensorboard/` |
//! | [`CurvesLogger`] | `curves.svg` |
//! | `MlflowLogger`, with the feature `mlflow` | to a tracking server |
//! | `WandbLogger`, with the feature `wandb` | `wandb/`, for `wandb sync` |
//!
//! A trainer calls its loggers, but they work alone too:
//!
//! ```
//! use fulmen_core::logger::{Logger, RunInfo, Stamp, Status};
//! use fulmen_loggers::CsvLogger;
//!
//! let dir = tempfile::tempdir()?;
//! let mut logger = CsvLogger::new();
//! logger.open(&RunInfo::new(dir.path()))?;
//! logger.log_scalars(Stamp::new(1, 0), &[("loss".into(), 0.5)])?;
//! logger.close(Status::Completed)?;
//! assert_eq!(std::fs::read_to_string(dir.path().join("metrics.csv"))?, "step,epoch,loss\n1,0,0.5\n");
//! # anyhow::Ok(())
//! ```

mod appender;
mod curves;
mod encode;
#[cfg(any(feature = "mlflow", feature = "wandb"))]
mod environment;
mod files;
#[cfg(feature = "mlflow")]
mod mlflow;
mod rows;
mod tensorboard;
#[cfg(feature = "wandb")]
mod wandb;

pub use curves::CurvesLogger;
#[cfg(feature = "mlflow")]
pub use mlflow::MlflowLogger;
pub use rows::{CsvLogger, JsonLinesLogger};
pub use tensorboard::TensorBoardLogger;
#[cfg(feature = "wandb")]
pub use wandb::WandbLogger;

/// A logger's state between `open` and `close`.
fn opened<T>(state: &mut Option<T>) -> anyhow::Result<&mut T> {
    state.as_mut().ok_or_else(|| anyhow::anyhow!("the logger has no run; call `open` first"))
}
