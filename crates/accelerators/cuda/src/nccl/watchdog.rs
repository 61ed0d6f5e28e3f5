//! Waits for work that all ranks share.
//!
//! NCCL does not always notice that a peer has died, and the strategy does. So the ranks wait in short
//! rounds, and all-gather their status through the strategy after each.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

const ROUND: Duration = Duration::from_millis(100);
/// The most that a round counts for. A longer one was suspended, or waited for a late rank under the
/// strategy's own timeout.
const LONGEST_ROUND: Duration = ROUND.saturating_mul(3);
const PAUSE: Duration = Duration::from_micros(20);

/// Gives every rank's bytes, in rank order.
pub(super) type Gather = dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>> + Send + Sync;

pub(super) struct Watchdog {
    pub(super) gather: Box<Gather>,
    pub(super) timeout: Duration,
}

impl Watchdog {
    /// Returns once `has_finished` has held on every rank. All ranks time out in the same round.
    pub(super) fn wait(&self, mut has_finished: impl FnMut() -> Result<bool>) -> Result<()> {
        let (mut waited, mut is_done) = (Duration::ZERO, has_finished()?);
        loop {
            let round = Instant::now();
            while !is_done && round.elapsed() < ROUND {
                thread::sleep(PAUSE);
                is_done = has_finished()?;
            }
            let statuses = (self.gather)(&[is_done.into(), (waited >= self.timeout).into()])?;
            waited += round.elapsed().min(LONGEST_ROUND);
            let busy: Vec<_> = (0..statuses.len()).filter(|&rank| statuses[rank][0] == 0).collect();
            if busy.is_empty() {
                return Ok(());
            }
            ensure!(
                statuses.iter().all(|status| status[1] == 0),
                "NCCL did not finish on ranks {busy:?} in {:?}; raise collective_timeout if they are only slow",
                self.timeout
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    /// Rank 0's watchdog, with `peer` giving rank 1's status for each round.
    fn with_peer(peer: fn(u8) -> Result<[u8; 2]>) -> Watchdog {
        let round = AtomicU8::new(0);
        let gather =
            move |own: &[u8]| Ok(vec![own.into(), peer(round.fetch_add(1, Ordering::SeqCst))?.into()]);
        Watchdog { gather: Box::new(gather), timeout: Duration::MAX }
    }

    #[test]
    fn a_finished_rank_waits_for_the_others_and_shares_their_timeout() {
        with_peer(|round| Ok([(round == 3).into(), 0])).wait(|| Ok(true)).unwrap();
        let error = with_peer(|round| Ok([0, (round == 3).into()])).wait(|| Ok(true)).unwrap_err();
        assert!(error.to_string().contains("did not finish on ranks [1]"), "{error}");
    }

    #[test]
    fn a_suspension_does_not_count_towards_the_timeout() {
        const TIMEOUT: Duration = Duration::from_secs(1);
        let suspended_once = |round| {
            if round == 0 {
                thread::sleep(TIMEOUT);
            }
            Ok([(round == 2).into(), 0])
        };
        Watchdog { timeout: TIMEOUT, ..with_peer(suspended_once) }.wait(|| Ok(true)).unwrap();
    }

    #[test]
    fn a_peer_that_dies_ends_a_wait_that_never_would() {
        let watchdog = with_peer(|round| if round < 2 { Ok([0, 0]) } else { anyhow::bail!("rank 1 died") });
        assert_eq!(watchdog.wait(|| Ok(false)).unwrap_err().to_string(), "rank 1 died");
    }
}
