//! Data-parallel strategies for Fulmen.
