//! Tests of the loggers, through the `Logger` contract and on real files and servers.

mod csv;
mod curves;
mod harness;
mod mlflow;
mod rows;
mod tensorboard;
