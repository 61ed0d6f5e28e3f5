//! Guesses the next block from the order in which earlier passes used them.

use std::collections::HashMap;

use fulmen_core::internal::Prefetcher;

/// The two latest blocks, which tell a backward pass from a forward one.
type History = [Option<usize>; 2];

#[derive(Default)]
pub(super) struct Trace {
    history: History,
    /// What followed the last time.
    successors: HashMap<History, usize>,
}

impl Prefetcher for Trace {
    fn restart(&mut self) {
        self.history = History::default();
    }

    fn next_after(&mut self, block: usize) -> Option<usize> {
        self.successors.insert(self.history, block);
        self.history = [self.history[1], Some(block)];
        self.successors.get(&self.history).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_step_is_foreseen_in_both_directions() {
        let mut trace = Trace::default();
        let mut step = || {
            trace.restart();
            [0, 1, 2, 1, 0].map(|block| trace.next_after(block))
        };
        assert_eq!(step(), [None; 5]);
        assert_eq!(step(), [Some(1), Some(2), Some(1), Some(0), None]);
    }
}
