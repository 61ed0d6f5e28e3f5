//! Tests of the loggers, through the `Logger` contract and on real files and servers.

mod csv;
mod curves;
#[cfg(target_os = "linux")]
mod growth;
mod harness;
mod job;
mod mlflow;
mod mlflow_settings;
mod mock;
#[cfg(unix)]
mod other_files;
mod rows;
mod tensorboard;
mod wandb;
mod with_wandb;
