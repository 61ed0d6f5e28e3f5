//! The order in which one device of a pipeline works.

/// One pass over the chunk with this index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Forward(usize),
    Backward(usize),
}

/// A device runs just far enough ahead to keep the later ones busy, and then alternates. So it holds
/// the activations of one chunk for each device from itself on, however many chunks there are.
pub(crate) fn one_forward_one_backward(later_devices: usize, chunks: usize) -> impl Iterator<Item = Action> {
    let lead = later_devices.min(chunks);
    let tick = move |tick: usize| {
        [(tick < chunks).then_some(Action::Forward(tick)), tick.checked_sub(lead).map(Action::Backward)]
    };
    (0..chunks + lead).flat_map(tick).flatten()
}

#[cfg(test)]
mod tests {
    use super::Action::{Backward as B, Forward as F};
    use super::*;

    #[test]
    fn a_device_leads_by_the_number_of_later_ones() {
        let moves = |later, chunks| one_forward_one_backward(later, chunks).collect::<Vec<_>>();
        assert_eq!(moves(0, 2), [F(0), B(0), F(1), B(1)]);
        assert_eq!(moves(1, 3), [F(0), F(1), B(0), F(2), B(1), B(2)]);
        assert_eq!(moves(5, 2), [F(0), F(1), B(0), B(1)]);
    }
}
