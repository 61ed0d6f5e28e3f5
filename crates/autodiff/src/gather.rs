//! A differentiable gather across the devices.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::tensor::Tensor;

use crate::backends::graph_of;
use crate::erased::{Erased, erase, is_tracked, later_zeros, leaf, raise, typed};
use crate::node::{Node, link};
use crate::scope;

/// The result of [`Host::exchange`](crate::scope::Host::exchange). None of its tensors has autodiff.
#[derive(Clone)]
pub struct Exchange {
    /// The rows of all devices.
    pub all: Erased,
    /// Where this device's are among them.
    pub own: Range<usize>,
    /// Sums the devices' gradients of `all`.
    pub sum: Arc<dyn Fn(Erased) -> Result<Erased> + Send + Sync>,
}

/// Every device's `rows`, and the index of this device's first.
pub fn gather<const D: usize>(rows: Tensor<D>) -> Result<(Tensor<D>, usize)> {
    let (rows, strategy) = (erase(rows.clone()), rows.gradient_checkpointing_strategy());
    let is_tracked = is_tracked(&rows);
    ensure!(!is_tracked || graph_of(&rows).is_some(), "this device's backend cannot differentiate a gather");
    let (replayed, host) = scope::with(|it| (it.replaying.as_mut().map(Iterator::next), it.host.clone()));
    let exchange = match (replayed, host) {
        (Some(Some(exchange)), host) => {
            host.inspect(|host| drop(host.reseed()));
            exchange
        }
        (Some(None), _) => {
            anyhow::bail!("a recomputed block gathers more often in its second run; make both alike")
        }
        (None, Some(host)) => {
            let exchange = host.exchange(rows.clone().without_autodiff(), is_tracked)?;
            // Other threads may have used the generator during the wait.
            drop(host.reseed());
            exchange
        }
        (None, None) => return Ok((typed(rows), 0)),
    };
    scope::with(|it| it.recording.iter_mut().for_each(|log| log.push(exchange.clone())));

    let Exchange { all, own, sum } = exchange;
    let offset = own.start;
    if !is_tracked {
        return Ok((typed(leaf(all, strategy, false)), offset));
    }
    let node = Node::new(rows, move |gradient| {
        let sum: Tensor<D> = typed(sum(gradient()).unwrap_or_else(|error| raise(error)));
        Some(erase(sum.narrow(0, own.start, own.len())))
    });
    let (zeros, earlier) = (later_zeros(&all), scope::with(|it| it.tape.gathers.take()));
    let all = Node { earlier, ..node }.record(all);
    let latest = link(None, all.clone(), || Some(zeros()));
    scope::with(|it| it.tape.gathers = Some(latest));
    Ok((typed(all), offset))
}

/// Whether batch norm is to take the statistics of all devices.
pub fn synchronizes_batch_norm() -> bool {
    scope::with(|it| it.host.as_ref().is_some_and(|host| host.synchronizes_batch_norm()))
}

/// [`gather`] for one call of batch norm.
pub fn synchronize_batch_norm(statistics: Tensor<2>) -> Tensor<2> {
    scope::with(|it| it.tape.synchronized_norms += 1);
    gather(statistics).unwrap_or_else(|error| raise(error)).0
}
