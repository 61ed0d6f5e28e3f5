//! Tests of the loggers, through the `Logger` contract and on real files and servers.

mod csv;
mod curves;
#[cfg(target_os = "linux")]
mod growth;
mod harness;
mod mlflow;
mod mlflow_settings;
mod other_files;
mod rows;
mod tensorboard;
