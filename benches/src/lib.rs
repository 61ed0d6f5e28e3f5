//! Fulmen's benchmarks.
