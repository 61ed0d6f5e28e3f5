//! Typed access to an injected environment.

use crate::{Error, Result};

/// The environment as one launcher's detector sees it.
#[derive(Clone, Copy)]
pub(super) struct Vars<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    /// The variable by which the launcher was detected. The error for a missing variable names it.
    marker: &'static str,
}

impl<'a> Vars<'a> {
    /// The environment, if `marker` is set in it.
    pub(super) fn marked(lookup: &'a dyn Fn(&str) -> Option<String>, marker: &'static str) -> Option<Self> {
        Some(Self { lookup, marker }).filter(|vars| vars.has(marker))
    }

    /// An empty variable counts as unset, since that is how job templates leave unused ones.
    pub(super) fn get(self, name: &str) -> Option<String> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    pub(super) fn has(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn text(self, name: &'static str) -> Result<String> {
        self.get(name).ok_or(Error::MissingVariable { name, because: self.marker })
    }

    pub(super) fn number(self, name: &'static str) -> Result<usize> {
        self.number_where(name, "a whole number", |_| true)
    }

    pub(super) fn count(self, name: &'static str) -> Result<usize> {
        self.number_where(name, "a positive whole number", |count| count > 0)
    }

    pub(super) fn index(self, name: &'static str, count: usize) -> Result<usize> {
        self.number_where(name, &format!("a whole number below {count}"), |index| index < count)
    }

    pub(super) fn number_where(
        self,
        name: &'static str,
        expected: &str,
        valid: impl Fn(usize) -> bool,
    ) -> Result<usize> {
        // 32 bits, so that the product of two cannot overflow.
        let number = self.text(name)?.trim().parse::<u32>().ok().map(|number| number as usize);
        number.filter(|&number| valid(number)).ok_or_else(|| self.invalid(name, expected))
    }

    pub(super) fn invalid(self, name: &'static str, expected: &str) -> Error {
        Error::Variable { name, value: self.get(name).unwrap_or_default(), expected: expected.to_owned() }
    }

    /// The values of those of `names` that are set, as one string.
    pub(super) fn joined(self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.get(name)).collect::<Vec<_>>().join("/")
    }
}
