//! Bounds the memory that a collective needs beside its tensors, which is two flat copies of one bucket.

/// 64 MiB of f32.
const MOST_ELEMENTS: usize = 1 << 24;

/// How many of the tensors with these `lengths` go into each bucket. A larger one has a bucket to itself.
pub(super) fn bucket_sizes(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let (mut sizes, mut room) = (Vec::new(), 0);
    for length in lengths {
        match sizes.last_mut().filter(|_| length <= room) {
            Some(size) => *size += 1,
            None => (_, room) = (sizes.push_mut(1), MOST_ELEMENTS),
        }
        room = room.saturating_sub(length);
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_tensor_exceeds_the_bound() {
        let half = MOST_ELEMENTS / 2;
        assert_eq!(bucket_sizes([half, half, 1, 3 * half, 1, 1].into_iter()), [2, 1, 1, 2]);
    }
}
