//! A table of the model's modules.

use std::collections::HashMap;

use anyhow::Result;
use fulmen_core::{Bound, Callback, Context, Parameter};
use indicatif::{DecimalBytes, HumanCount};

use crate::text::{print, table};

/// Prints the model's modules, with their types, parameters and sizes, to stderr when `fit` starts.
///
/// A tied weight counts once. Buffers, such as batch-norm statistics, add to the size but are not
/// parameters, and a module with no tensor, such as dropout, has no row.
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelSummary {
    max_depth: Bound,
    text: Option<String>,
}

impl Default for ModelSummary {
    fn default() -> Self {
        Self::new()
    }
}

impl ModelSummary {
    /// Lists the model's own fields.
    pub fn new() -> Self {
        Self { max_depth: Bound::Finite(1), text: None }
    }

    /// Lists modules down to this depth. With 0 only the totals are left.
    pub fn max_depth(self, depth: impl Into<Bound>) -> Self {
        Self { max_depth: depth.into(), ..self }
    }

    /// The summary of the latest `fit`.
    pub fn text(&self) -> Option<&str> {
        self.text.as_deref()
    }

    fn describe(&self, parameters: &[Parameter]) -> String {
        let mut total = Counts::default();
        let mut modules: Vec<(&str, &str, Counts)> = Vec::new();
        let mut places = HashMap::new();
        for parameter in parameters {
            total.add(parameter);
            let levels = (1..).map(Bound::Finite).take_while(|&depth| depth <= self.max_depth);
            for ((path, kind), _) in parent_modules(parameter).zip(levels) {
                let place = *places.entry(path).or_insert(modules.len());
                if place == modules.len() {
                    modules.push((path, kind, Counts::default()));
                }
                modules[place].2.add(parameter);
            }
        }
        let model =
            parameters.first().and_then(|first| first.containers().first()).map_or("Model", String::as_str);
        let totals = format!(
            "{model}: {} parameters ({} trainable, {} frozen), {}",
            HumanCount(total.trainable + total.frozen),
            HumanCount(total.trainable),
            HumanCount(total.frozen),
            DecimalBytes(total.bytes)
        );
        if modules.is_empty() {
            return totals;
        }
        let rows: Vec<_> = modules.iter().map(|(path, kind, counts)| counts.row(path, kind)).collect();
        format!("{}\n{totals}", table(["Module", "Type", "State", "Parameters", "Size"], &rows, 3))
    }
}

/// The path and type of each module above a tensor, outermost first. A tensor that is a field of the
/// model itself stands for its own module.
fn parent_modules(parameter: &Parameter) -> impl Iterator<Item = (&str, &str)> {
    let path = parameter.path();
    let paths = path.match_indices('.').map(|(end, _)| &path[..end]);
    let kinds = parameter.containers().iter().skip(1).map(String::as_str);
    paths.zip(kinds).chain((!path.contains('.')).then_some((path, "Param")))
}

#[derive(Default)]
struct Counts {
    trainable: u64,
    frozen: u64,
    bytes: u64,
}

impl Counts {
    fn add(&mut self, parameter: &Parameter) {
        self.bytes += parameter.bytes() as u64;
        if !parameter.is_buffer() {
            let count = if parameter.is_trainable() { &mut self.trainable } else { &mut self.frozen };
            *count += parameter.elements() as u64;
        }
    }

    fn row(&self, path: &str, kind: &str) -> [String; 5] {
        let state = match (self.trainable, self.frozen) {
            (0, 0) => "buffer",
            (_, 0) => "trainable",
            (0, _) => "frozen",
            _ => "partly frozen",
        };
        let (count, size) = (HumanCount(self.trainable + self.frozen), DecimalBytes(self.bytes));
        [path.to_owned(), kind.to_owned(), state.to_owned(), count.to_string(), size.to_string()]
    }
}

impl Callback for ModelSummary {
    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        let text = self.describe(ctx.parameters());
        if ctx.is_global_zero() {
            print(&text);
        }
        self.text = Some(text);
        Ok(())
    }
}
