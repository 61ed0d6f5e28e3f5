//! Checkpointing, early stopping, progress and other callbacks for Fulmen.
