//! The cache of compiled graphs.

use anyhow::{Context, Result};

use crate::recompiles::Recompiles;
use crate::{Executor, Graph, HashMap};

/// A run needs about ten. One whose shapes vary without end must not keep a program for each.
const CAPACITY: usize = 64;

pub(crate) struct Programs<E: Executor> {
    cached: HashMap<Graph, Cached<E::Program>>,
    pub(crate) runs: u64,
    pub(crate) compiles: u64,
    pub(crate) recompiles: Recompiles,
}

struct Cached<P> {
    program: P,
    last_run: u64,
}

impl<E: Executor> Programs<E> {
    pub(crate) fn new() -> Self {
        Self { cached: HashMap::default(), runs: 0, compiles: 0, recompiles: Recompiles::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.cached.len()
    }

    pub(crate) fn clear(&mut self) {
        self.cached.clear();
    }

    /// Calls `run` with the graph's program, which is compiled unless it is cached.
    pub(crate) fn run<T>(
        &mut self,
        graph: Graph,
        executor: &mut E,
        run: impl FnOnce(&mut E, &E::Program) -> Result<T>,
    ) -> Result<T> {
        self.runs += 1;
        if let Some(cached) = self.cached.get_mut(&graph) {
            cached.last_run = self.runs;
            return run(executor, &cached.program);
        }
        self.compiles += 1;
        self.recompiles.note(&graph, self.cached.keys());
        let program = executor.compile(&graph);
        let program =
            program.with_context(|| format!("cannot compile a graph of {} operations", graph.nodes.len()))?;
        // A program that does not fit fails on its first run, and waiting makes that this step's error.
        let outcome = run(executor, &program).and_then(|outputs| executor.wait().map(|()| outputs));
        if self.cached.len() == CAPACITY {
            let oldest = self.cached.values().map(|cached| cached.last_run).min();
            self.cached.retain(|_, cached| Some(cached.last_run) != oldest);
        }
        self.cached.insert(graph, Cached { program, last_run: self.runs });
        outcome
    }
}
