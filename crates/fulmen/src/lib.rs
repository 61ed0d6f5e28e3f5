//! A training framework for burn.

pub mod cli;
mod defaults;
pub mod files;

pub use defaults::{Standard, TrainerDefaults};
pub use fulmen_callbacks as callbacks;
pub use fulmen_core::*;
pub use fulmen_cpu::Cpu;
pub use fulmen_loggers as loggers;
pub use fulmen_strategies as strategies;

/// What most programs need, burn's prelude included.
pub mod prelude {
    pub use anyhow::Result;
    pub use burn::prelude::*;
    pub use fulmen_core::data::{Data, DataLoader, DataModule, Source};
    pub use fulmen_core::{Callback, Context, Loss, Optimization, Plan, Predict, Span, Step, Task, Trainer};

    pub use crate::TrainerDefaults;
}
