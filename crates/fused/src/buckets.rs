//! Groups neighbouring tensors, so that each group stays within a size.

use std::ops::Range;

/// The indices in each bucket, whose `sizes` add up to at most `most`. A larger tensor has a bucket to itself.
pub fn buckets(sizes: impl IntoIterator<Item = usize>, most: usize) -> Vec<Range<usize>> {
    let (mut buckets, mut filled) = (Vec::<Range<usize>>::new(), 0);
    for (index, size) in sizes.into_iter().enumerate() {
        match buckets.last_mut().filter(|_| filled + size <= most) {
            Some(bucket) => (bucket.end, filled) = (index + 1, filled + size),
            None => (_, filled) = (buckets.push_mut(index..index + 1), size),
        }
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_tensor_exceeds_the_bound() {
        assert_eq!(buckets([4, 4, 1, 12, 1, 1], 8), [0..2, 2..3, 3..4, 4..6]);
    }
}
