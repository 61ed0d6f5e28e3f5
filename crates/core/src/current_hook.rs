//! Which callback and hook are running, so that a change or a request can be recorded with its author.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The key for the code that drives a [`Fit`](crate::Fit). Unlike a callback, that code is in every resumed run.
pub(crate) const CALLER: &str = "";

/// `Setup` and `FitStart` run again when a run resumes. `Later` is any other hook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hook {
    Setup,
    FitStart,
    #[default]
    Later,
}

#[derive(Default)]
pub(crate) struct CurrentHook {
    /// The name of the task's hooks and of each callback, with `#2` and so on after a name that is taken.
    pub(crate) keys: Vec<String>,
    index: Option<usize>,
    pub(crate) hook: Hook,
}

impl CurrentHook {
    pub(crate) fn new(keys: Vec<String>) -> Self {
        Self { keys, ..Self::default() }
    }

    pub(crate) fn enter(&mut self, index: usize, hook: &str) {
        self.index = Some(index);
        self.hook = match hook {
            "setup" => Hook::Setup,
            "on_fit_start" => Hook::FitStart,
            _ => Hook::Later,
        };
    }

    pub(crate) fn leave(&mut self) {
        (self.index, self.hook) = (None, Hook::Later);
    }

    pub(crate) fn key(&self) -> &str {
        self.index.and_then(|index| self.keys.get(index)).map_or(CALLER, String::as_str)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        key == CALLER || self.keys.iter().any(|own| own == key)
    }
}

pub(crate) fn keys_of(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut uses = BTreeMap::new();
    let key = |name: String| match *uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
        1 => name,
        nth => format!("{name}#{nth}"),
    };
    names.map(key).collect()
}
