//! The examples and their command line, run as real processes, and the file readers behind them.
//!
//! `cargo test` builds the examples, unless `--test` narrows it; then run `cargo build --examples` first.
#![cfg(unix)]

mod bad_data;
mod command_line;
mod interruption;
mod launchers;
mod learning;
#[cfg(target_os = "linux")]
mod over_tcp;
mod process;
mod readers;
mod recipes;
mod spawned;
mod tool;
mod weights;
