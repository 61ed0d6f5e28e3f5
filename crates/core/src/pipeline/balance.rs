//! Splits a sequence of stages into parts of similar cost.

/// The number of stages on each of `devices`, at least one, that minimizes the largest load.
pub(super) fn even(costs: &[f64], devices: usize) -> Vec<usize> {
    let sum = |from: usize, to: usize| costs[from..to].iter().sum::<f64>();
    // `best[end]` is the load and the balance for `costs[..end]` on the devices so far.
    let mut best: Vec<_> = (0..=costs.len()).map(|end| (sum(0, end), vec![end])).collect();
    for used in 1..devices {
        // Downwards, so that the entries below `end` are still those for one device fewer.
        for end in (used + 1..=costs.len()).rev() {
            let options = (used..end).map(|start| (best[start].0.max(sum(start, end)), start));
            let (load, start) = options.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the range is not empty");
            best[end] = (load, [&best[start].1[..], &[end - start]].concat());
        }
    }
    best.swap_remove(costs.len()).1
}

#[cfg(test)]
mod tests {
    use super::even;

    #[test]
    fn the_busiest_device_gets_as_little_as_possible_and_none_gets_nothing() {
        assert_eq!(even(&[1.0, 1.0, 8.0, 8.0, 8.0, 8.0, 1.0], 2), [4, 3]);
        assert_eq!(even(&[9.0, 1.0, 1.0, 1.0, 6.0, 5.0], 3), [1, 4, 1]);
        assert_eq!(even(&[0.0, 0.0, 7.0], 3), [1, 1, 1]);
        assert_eq!(even(&[2.0, 3.0], 1), [2]);
    }
}
