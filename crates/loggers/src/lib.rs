//! CSV, JSON Lines, TensorBoard and MLflow loggers for Fulmen.
