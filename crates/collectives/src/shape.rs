//! How a job's ranks are laid out over nodes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Equal nodes, each holding a run of consecutive ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) nodes: usize,
    pub(crate) per_node: usize,
}

impl Shape {
    pub(crate) fn size(self) -> usize {
        self.nodes.saturating_mul(self.per_node)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a world size of {} ({} per node on {} node(s))", self.size(), self.per_node, self.nodes)
    }
}
