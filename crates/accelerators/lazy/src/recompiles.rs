//! Notices a run that keeps compiling, and says why it does.

use burn_ir::OperationIr;

use crate::{Graph, name_of};

/// Warn if this many of the latest 16 steps compiled. A healthy run compiles only in its first steps and at
/// the end of its first epoch.
const TOO_MANY: u32 = 10;

#[derive(Default)]
pub(crate) struct Recompiles {
    /// A bit for each of the latest steps that compiled, with the current one lowest.
    history: u16,
    has_warned: bool,
}

impl Recompiles {
    pub(crate) fn end_step(&mut self) {
        self.history <<= 1;
    }

    /// Records that `graph` is about to be compiled.
    pub(crate) fn note<'a>(&mut self, graph: &Graph, cached: impl Iterator<Item = &'a Graph>) {
        self.history |= 1;
        if self.history.count_ones() < TOO_MANY || self.has_warned {
            return;
        }
        if let Some(nearest) = cached.max_by_key(|other| likeness(graph, other)) {
            self.has_warned = true;
            tracing::warn!(
                "{TOO_MANY} of the last {} steps had to be compiled, which is slow; in the latest, {}",
                u16::BITS,
                difference(graph, nearest)
            );
        }
    }
}

fn common_nodes(one: &Graph, other: &Graph) -> usize {
    one.nodes.iter().zip(&other.nodes).take_while(|(one, other)| one == other).count()
}

/// Graphs that part at the same node are ranked by the operations that they have in the same places. The cache has no
/// order that could decide between them.
fn likeness(one: &Graph, other: &Graph) -> (usize, usize) {
    let pairs = one.nodes.iter().zip(&other.nodes);
    (
        common_nodes(one, other),
        pairs.filter(|(one, other)| name_of(&one.operation) == name_of(&other.operation)).count(),
    )
}

fn difference(new: &Graph, old: &Graph) -> String {
    const SAME_WORK: &str = "give every step the same operations";
    let position = common_nodes(new, old);
    let (new, old) = match (new.nodes.get(position), old.nodes.get(position)) {
        (Some(new), Some(old)) => (&new.operation, &old.operation),
        (None, None) => return "other tensors outlived the step; keep the same ones each time".to_owned(),
        _ => {
            return format!(
                "{} operations ran in place of {}; {SAME_WORK}",
                new.nodes.len(),
                old.nodes.len()
            );
        }
    };
    let shapes = |operation: &OperationIr| -> Vec<_> {
        operation.nodes().iter().map(|tensor| tensor.shape.to_vec()).collect()
    };
    let (name, old_name) = (name_of(new), name_of(old));
    if name != old_name {
        format!("`{name}` ran in place of `{old_name}`; {SAME_WORK}")
    } else if shapes(new) != shapes(old) {
        format!(
            "`{name}` had the shapes {:?} in place of {:?}; pad the batches to a few fixed sizes",
            shapes(new),
            shapes(old)
        )
    } else {
        format!("`{name}` had another operand, range or integer; pass numbers that change in a tensor")
    }
}
