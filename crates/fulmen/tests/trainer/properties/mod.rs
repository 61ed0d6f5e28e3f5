//! Seeded cases that try the features together. `FULMEN_CASES` sets how many, and `FULMEN_FIRST_CASE` which.

mod changed_resume;
mod plain_loop;
mod reference;

use std::ops::Range;

use crate::support::number_in;

fn seeds(usual_count: u64) -> Range<u64> {
    let first = number_in("FULMEN_FIRST_CASE", 0);
    first..first + number_in("FULMEN_CASES", usual_count)
}
