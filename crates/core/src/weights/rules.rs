//! A user's rules for names and layouts, which are the same on the way in and out.

use std::collections::BTreeMap;

use crate::pattern::matches;
use crate::suggest::suggest;

#[derive(Default)]
pub(super) struct Rules {
    pub(super) renames: Vec<(String, String)>,
    pub(super) skipped: Vec<String>,
    pub(super) transposed: Vec<(String, bool)>,
}

impl Rules {
    pub(super) fn skips(&self, name: &str) -> bool {
        self.skipped.iter().any(|pattern| matches(pattern, name))
    }

    pub(super) fn renamed(&self, name: &str) -> String {
        self.renames.iter().fold(name.to_owned(), |name, (from, to)| renamed(&name, from, to))
    }

    /// Maps the new name of each value that is not skipped to its old name and the value. Two values may get the same
    /// name only if they `are_equal`.
    pub(super) fn apply<T>(
        &self,
        named: impl IntoIterator<Item = (String, T)>,
        are_equal: impl Fn(&T, &T) -> bool,
    ) -> Result<BTreeMap<String, (String, T)>, String> {
        let mut all: BTreeMap<_, (String, T)> = BTreeMap::new();
        for (old, value) in named.into_iter().filter(|(name, _)| !self.skips(name)) {
            let new = self.renamed(&old);
            if let Some((other, _)) = all.get(&new).filter(|(_, other)| !are_equal(other, &value)) {
                return Err(format!(
                    "`{other}` and `{old}` differ, and would both be `{new}`; skip one, or rename it"
                ));
            }
            all.insert(new, (old, value));
        }
        Ok(all)
    }

    /// What the last rule that matches one of a matrix's `names` says.
    pub(super) fn is_transposed(&self, names: &[&str]) -> Option<bool> {
        let rule =
            self.transposed.iter().rfind(|(pattern, _)| names.iter().any(|name| matches(pattern, name)));
        rule.map(|(_, is_transposed)| *is_transposed)
    }

    /// A misspelt pattern would leave a square matrix wrong with no other sign.
    pub(super) fn require_matches(&self, names: &[&str]) -> Result<(), String> {
        let is_unused = |pattern: &&String| !names.iter().any(|name| matches(pattern, name));
        match self.transposed.iter().map(|(pattern, _)| pattern).find(is_unused) {
            Some(pattern) => Err(format!(
                "`{pattern}`, given to `transposed`, matches no tensor; {}",
                suggest(pattern, names.iter().copied())
            )),
            None => Ok(()),
        }
    }
}

fn renamed(name: &str, from: &str, to: &str) -> String {
    let components = |text| str::split(text, '.').filter(|part| !part.is_empty()).collect::<Vec<_>>();
    let (name, from, to) = (components(name), components(from), components(to));
    if from.is_empty() {
        return [to, name].concat().join(".");
    }
    let (mut result, mut rest) = (Vec::new(), &name[..]);
    while let [first, later @ ..] = rest {
        let pairs = from.iter().zip(rest);
        if rest.len() >= from.len() && pairs.clone().all(|(wanted, found)| wanted == found || *wanted == "*")
        {
            let mut stars = pairs.filter(|(wanted, _)| **wanted == "*").map(|(_, found)| found);
            result
                .extend(to.iter().map(|part| if *part == "*" { stars.next().unwrap_or(part) } else { part }));
            rest = &rest[from.len()..];
        } else {
            result.push(first);
            rest = later;
        }
    }
    result.into_iter().copied().collect::<Vec<_>>().join(".")
}

#[cfg(test)]
mod tests {
    #[test]
    fn renames_replace_whole_components_and_carry_stars_over() {
        for (name, from, to, expected) in [
            ("a.bc.b.w", "b", "x.y", "a.bc.x.y.w"),
            ("a.w", "", "net", "net.a.w"),
            ("net.a.w", "net", "", "a.w"),
            ("h.3.attn.w", "h.*.attn", "blocks.*.attention", "blocks.3.attention.w"),
            ("s.1.l.2.w", "s.*.l.*", "layer.*.*", "layer.1.2.w"),
            ("h.3", "h.*.attn", "x", "h.3"),
        ] {
            assert_eq!(super::renamed(name, from, to), expected);
        }
    }
}
