//! Deals a phase's parameters out to the ranks that keep their optimizer state.

use std::cmp::Reverse;

use crate::Parameter;

/// A parameter is never cut, because an optimizer may need all of it, as Muon does.
pub(crate) struct Shards {
    owners: Vec<usize>,
    rank: usize,
}

impl Shards {
    /// Largest first, each to the rank that has least. Those that train now go before the frozen ones,
    /// so that the shares are even both before and after unfreezing.
    pub(super) fn deal(
        parameters: &[Parameter],
        is_in_phase: impl Fn(usize) -> bool,
        (rank, ranks): (usize, usize),
    ) -> Self {
        let mut order: Vec<_> = (0..parameters.len()).filter(|&index| is_in_phase(index)).collect();
        order
            .sort_by_key(|&index| (!parameters[index].is_trainable(), Reverse(parameters[index].elements())));
        let (mut owners, mut loads) = (vec![0; parameters.len()], vec![0; ranks]);
        for index in order {
            let idlest = (0..ranks).min_by_key(|&rank| loads[rank]).expect("a job has a rank");
            loads[idlest] += parameters[index].elements();
            owners[index] = idlest;
        }
        Self { owners, rank }
    }

    pub(crate) fn owner(&self, parameter: usize) -> usize {
        self.owners[parameter]
    }

    pub(crate) fn is_own(&self, parameter: usize) -> bool {
        self.owners[parameter] == self.rank
    }
}
