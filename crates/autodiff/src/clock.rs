//! Makes a node's backward step run soon after those of its consumers.
//!
//! burn runs the steps by depth, so a node on a leaf would run last. An untracked parent gives it any depth. The
//! depths are fixed, and not measured, because they decide the order in which gradients are added.

use std::sync::{Mutex, PoisonError};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, AutodiffBackend, Flex};
use burn::tensor::DType;

/// More than models usually have between two parameters. With more, gradients are only reported later.
const DEPTH_OF_TICK: usize = 32;

/// An untracked node that is `tick` ticks deep.
pub(crate) fn at(tick: usize) -> NodeGuard {
    static TICKS: Mutex<Vec<FloatTensor<Autodiff<Flex>>>> = Mutex::new(Vec::new());
    let mut ticks = TICKS.lock().unwrap_or_else(PoisonError::into_inner);
    while ticks.len() <= tick {
        let next = match ticks.last() {
            None => Autodiff::<Flex>::from_inner(FlexTensor::zeros([1].into(), DType::F32)),
            Some(last) => (0..DEPTH_OF_TICK).fold(last.clone(), |tensor, _| {
                let (value, node) = tensor.into_parts();
                Deeper.prepare::<NoCheckpointing>([node]).compute_bound().stateless(value)
            }),
        };
        ticks.push(next);
    }
    ticks[tick].node()
}

#[derive(Debug)]
struct Deeper;

impl Backward<Flex, 1> for Deeper {
    type State = ();

    fn backward(self, _: Ops<(), 1>, _: &mut Gradients, _: &mut Checkpointer) {}
}
