//! Checking that all ranks hold the same named values.

use super::{Collective, Group};
use crate::{Error, Result, error::Attempt};

type Named = (String, String);

impl Group {
    /// Checks that every rank passes the same `(name, value)` pairs, in any order.
    ///
    /// # Errors
    ///
    /// Every rank gets the same [`Error::Disagreement`], for the first difference. The group stays usable.
    pub fn require_agreement(&mut self, values: &[(String, String)]) -> Result<()> {
        self.agree_as(Collective::Agreement, values)
    }

    /// The first collective of a job, which also waits for all ranks to join.
    pub(crate) fn handshake(&mut self, identity: &[Named]) -> Result<()> {
        let mut values = vec![("the layout".to_owned(), self.shape.to_string())];
        values.extend_from_slice(identity);
        while !self.is_joining() {
            match self.agree_as(Collective::Start, &values) {
                Err(Error::RanksLost(cause)) if self.rank == 0 => tracing::warn!("{cause}"),
                Err(Error::RanksLost(_)) => {}
                outcome => return outcome,
            }
        }
        Ok(())
    }

    fn agree_as(&mut self, collective: Collective, values: &[Named]) -> Result<()> {
        let own = serde_json::to_vec(values).attempting("encode the values to agree on")?;
        let gathered = self.gather_as(collective, &own)?;
        let decode = |bytes| serde_json::from_slice::<Vec<Named>>(bytes).attempting("decode a rank's values");
        let first = decode(&gathered[0])?;
        for (rank, bytes) in gathered.iter().enumerate().filter(|(_, bytes)| **bytes != gathered[0]) {
            let other = decode(bytes)?;
            for (key, _) in first.iter().chain(&other) {
                let (expected, found) = (describe(&first, key), describe(&other, key));
                if expected != found {
                    return Err(Error::Disagreement { key: key.clone(), rank, found, expected });
                }
            }
        }
        Ok(())
    }
}

/// Everything listed under `key`, quoted, so that no value reads like a missing one.
fn describe(values: &[Named], key: &str) -> String {
    let found: Vec<_> =
        values.iter().filter(|(name, _)| name == key).map(|(_, value)| format!("`{value}`")).collect();
    if found.is_empty() { "no such value".to_owned() } else { found.join(" and ") }
}
