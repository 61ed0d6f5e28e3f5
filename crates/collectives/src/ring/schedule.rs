//! What each rank of the ring does with each chunk, and in what order.
//!
//! A sum starts at rank 0 and goes up the ranks, each of which adds its term. That is rank order. From the last
//! rank the result goes on around the ring, as far as it is wanted.
//!
//! Chunk `k` reaches the rank at its hop `h` at the time `k + STRIDE * h`, and every rank works in order of time.
//! So both ends of a connection agree on the order of its messages.

/// How many chunks a rank may be ahead of the next. With 1, each would wait for every message.
const STRIDE: usize = 2;

/// The receives that a rank keeps posted. In a sum a rank has two steps for each time, so with more than
/// `2 * (STRIDE + 1)` posted it only ever waits for a rank that is at an earlier time, and no wait is circular.
pub(super) const WINDOW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// Sends the rank's own values.
    Start,
    /// Adds its own values to what arrives, and sends that.
    Add,
    /// The same, but the sum replaces its own values.
    AddInPlace,
    /// Sends what arrives.
    Forward,
    /// What arrives replaces its own values.
    Keep,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) chunk: usize,
    pub(super) action: Action,
    /// Whether the chunk goes on to the next rank.
    pub(super) sends: bool,
}

/// Each chunk has an owner that gets its sum. With none, all ranks do.
pub(super) fn sum(owners: &[Option<usize>], rank: usize, ranks: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    for (chunk, owner) in owners.iter().enumerate() {
        let last_hop = ranks - 1 + owner.map_or(ranks - 1, |owner| (owner + 1) % ranks);
        let is_wanted = owner.is_none_or(|owner| owner == rank);
        for hop in [rank, rank + ranks].into_iter().filter(|&hop| hop <= last_hop) {
            let action = match hop {
                0 => Action::Start,
                _ if hop == ranks - 1 && is_wanted => Action::AddInPlace,
                _ if hop < ranks => Action::Add,
                _ if is_wanted => Action::Keep,
                _ => Action::Forward,
            };
            steps.push((chunk + STRIDE * hop, hop, Step { chunk, action, sends: hop < last_hop }));
        }
    }
    in_order(steps)
}

/// Each chunk goes from its root to all other ranks. All roots start at once.
pub(super) fn share(roots: &[usize], rank: usize, ranks: usize) -> Vec<Step> {
    let mut started = vec![0; ranks];
    let step = |(chunk, &root): (usize, &usize)| {
        let hop = (rank + ranks - root) % ranks;
        let action = if hop == 0 { Action::Start } else { Action::Keep };
        started[root] += 1;
        (started[root] + STRIDE * hop, hop, Step { chunk, action, sends: hop < ranks - 1 })
    };
    in_order(roots.iter().enumerate().map(step).collect())
}

fn in_order(mut steps: Vec<(usize, usize, Step)>) -> Vec<Step> {
    steps.sort_unstable_by_key(|&(time, hop, _)| (time, hop));
    steps.into_iter().map(|(.., step)| step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_neighbours_agree(ranks: usize, steps_of: impl Fn(usize) -> Vec<Step>) {
        let chunks = |rank, is_message: fn(&Step) -> bool| {
            Vec::from_iter(steps_of(rank).into_iter().filter(is_message).map(|step| step.chunk))
        };
        for rank in 0..ranks {
            let sent = chunks(rank, |step| step.sends);
            assert_eq!(sent, chunks((rank + 1) % ranks, |step| step.action != Action::Start));
        }
    }

    #[test]
    fn each_rank_receives_what_the_previous_one_sends() {
        for ranks in 2..7 {
            let roots = Vec::from_iter((0..40).map(|chunk| chunk * chunk / 7 % ranks));
            let owners = Vec::from_iter(roots.iter().zip(0..).map(|(&root, k)| (k % 3 > 0).then_some(root)));
            assert_neighbours_agree(ranks, |rank| sum(&owners, rank, ranks));
            assert_neighbours_agree(ranks, |rank| share(&roots, rank, ranks));
        }
    }

    #[test]
    fn no_rank_of_1024_sends_a_chunk_more_than_twice() {
        let sends = |rank| sum(&[None], rank, 1024).iter().filter(|step| step.sends).count();
        assert_eq!((0..1024).map(sends).max(), Some(2));
        assert_eq!((0..1024).map(sends).sum::<usize>(), 2 * 1023);
    }
}
