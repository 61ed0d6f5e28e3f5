//! Reads the recorded cases.

use std::path::PathBuf;
use std::{env, fs};

use serde::de::DeserializeOwned;

/// Each case of a file, with a label for failures.
pub(crate) fn cases<T: DeserializeOwned>(name: &str) -> Vec<(String, T)> {
    let own = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/conformance/cases");
    let path = env::var_os("FULMEN_CONFORMANCE_DIR").map_or_else(own, PathBuf::from).join(name);
    let text =
        fs::read_to_string(&path).unwrap_or_else(|cause| panic!("cannot read {}: {cause}", path.display()));
    let lines =
        text.trim_start_matches('\u{feff}').lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let parse = |(index, line): (usize, &str)| {
        let label = format!("{name}:{}", index + 1);
        let case = serde_json::from_str(line).unwrap_or_else(|cause| panic!("{label}: {cause}"));
        (label, case)
    };
    let cases: Vec<_> = lines.map(parse).collect();
    assert!(!cases.is_empty(), "{} has no cases", path.display());
    cases
}
