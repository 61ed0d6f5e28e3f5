//! Fulmen's development commands.
fn main() {}
