//! Writes StableHLO as text. A [`Value`] is a tensor in the function being written, and its methods add
//! instructions, so a lowering reads like the formula that it stands for.

mod elementwise;
mod function;
mod reductions;
mod shapes;
mod target;

use std::fmt::Display;

pub(crate) use function::{Function, Value, replicas_of};
pub(crate) use reductions::{Fold, Window};
pub(crate) use shapes::Padding;
pub(crate) use target::Target;

/// The items with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// An attribute that is a list of integers.
pub(crate) fn array(items: impl IntoIterator<Item = impl Display>) -> String {
    match list(items) {
        none if none.is_empty() => "array<i64>".to_owned(),
        items => format!("array<i64: {items}>"),
    }
}
