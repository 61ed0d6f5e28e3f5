//! The direction of dependencies between the workspace's crates. Dev-dependencies are exempt.

use std::path::Path;

use anyhow::{Result, ensure};
use cargo_metadata::{Dependency, DependencyKind, Metadata, Package};

use crate::metadata;
use crate::shell::Shell;

const AUTODIFF: &str = "fulmen-autodiff";
const CORE: &str = "fulmen-core";
const FUSED: &str = "fulmen-fused";

/// The Fulmen crates that the crates under each folder may depend on; `None` allows all. The first
/// path that matches counts.
const LAYERS: &[(&str, Option<&[&str]>)] = &[
    ("crates/autodiff", Some(&[])),
    ("crates/fused", Some(&[])),
    ("crates/core", Some(&[AUTODIFF, FUSED])),
    ("crates/collectives", Some(&[])),
    ("crates/kernels", Some(&[AUTODIFF, FUSED])),
    ("crates/plot", Some(&[])),
    (
        "crates/accelerators/Cargo.toml",
        Some(&[CORE, "fulmen-cpu", "fulmen-cuda", "fulmen-ipu", "fulmen-tpu", "fulmen-wgpu", "fulmen-xla"]),
    ),
    ("crates/accelerators/cpu", Some(&[AUTODIFF, CORE, "fulmen-kernels"])),
    ("crates/accelerators/cubecl", Some(&[FUSED])),
    ("crates/accelerators/ipu", Some(&[CORE, "fulmen-lazy"])),
    ("crates/accelerators/tpu", Some(&[CORE, "fulmen-xla"])),
    ("crates/accelerators/xla", Some(&[CORE, FUSED, "fulmen-cuda", "fulmen-lazy"])),
    ("crates/accelerators/lazy", Some(&[AUTODIFF, CORE, FUSED])),
    ("crates/accelerators", Some(&[AUTODIFF, CORE, FUSED, "fulmen-cubecl"])),
    ("crates/callbacks", Some(&[CORE, "fulmen-plot"])),
    ("crates/loggers", Some(&[CORE, "fulmen-plot"])),
    ("crates/models", Some(&[CORE, "fulmen-kernels"])),
    ("crates/strategies", Some(&[CORE, "fulmen-collectives"])),
    ("crates/fulmen", None),
    ("benches", None),
    ("docs", None),
    ("xtask", Some(&[])),
];

/// The roots of the GPU, MPI, network and tokenizer code, which only a feature may bring in.
const OPT_IN: &[&str] = &[
    "burn-cubecl",
    "burn-remote",
    "cubecl",
    "cudarc",
    "hf-hub",
    "llvm-sys",
    "mpi",
    "object_store",
    "reqwest",
    "tokenizers",
    "tokio",
    "ureq",
    "wgpu",
];

/// burn's backends, as they are spelt in its features and after `burn-` in its crates.
const BACKENDS: &[&str] = &[
    "cpu", "cubecl", "cuda", "flex", "metal", "ndarray", "remote", "rocm", "tch", "vulkan", "webgpu", "wgpu",
];

pub(crate) fn check(shell: &Shell) -> Result<()> {
    let Metadata { workspace_root, packages, .. } = metadata::read(shell)?;
    let faults: Vec<_> =
        packages.iter().flat_map(|package| faults(package, workspace_root.as_ref())).collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    println!("{} crates keep to their layers", packages.len());

    let tree = |feature| {
        shell.read(&[
            "cargo",
            "tree",
            "--locked",
            "--package=fulmen",
            "--edges=no-dev",
            "--prefix=none",
            feature,
        ])
    };
    let heavy = |tree: &str| {
        Vec::from_iter(
            OPT_IN.iter().filter(|name| tree.lines().any(|line| line.starts_with(&format!("{name} v")))),
        )
    };
    let (default, whole) = (heavy(&tree("--features=default")?), heavy(&tree("--all-features")?));
    ensure!(default.is_empty(), "a default build must not depend on {default:?}");
    ensure!(
        whole.len() == OPT_IN.len(),
        "of {OPT_IN:?}, the features bring only {whole:?}; correct the list"
    );
    Ok(())
}

fn faults(package: &Package, root: &Path) -> Vec<String> {
    let name = package.name.as_str();
    let layer = LAYERS.iter().find(|(folder, _)| package.manifest_path.starts_with(root.join(folder)));
    let Some((_, allowed)) = layer else {
        return vec![format!("{name} is in no layer; add its folder to {}", file!())];
    };
    let is_forbidden =
        |other: &&str| other.starts_with("fulmen") && allowed.is_some_and(|all| !all.contains(other));
    let forbidden = shipped(package).map(|dependency| dependency.name.as_str()).filter(is_forbidden);
    let backends = backends(package).filter(|_| name == CORE);
    forbidden
        .map(|other| format!("{name} must not depend on {other}"))
        .chain(backends.map(|backend| format!("{name} must not name the backend {backend}")))
        .collect()
}

fn shipped(package: &Package) -> impl Iterator<Item = &Dependency> {
    package.dependencies.iter().filter(|dependency| dependency.kind != DependencyKind::Development)
}

fn backends(package: &Package) -> impl Iterator<Item = &str> {
    let of_burn = shipped(package).filter(|dependency| dependency.name.starts_with("burn"));
    let direct = of_burn
        .flat_map(|burn| burn.features.iter().map(String::as_str).chain(burn.name.strip_prefix("burn-")));
    let forwarded = package.features.values().flatten().filter(|feature| feature.starts_with("burn"));
    let forwarded = forwarded.filter_map(|feature| Some(feature.split_once('/')?.1));
    direct.chain(forwarded).filter(|name| BACKENDS.contains(name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn on(name: &str, kind: Option<&str>, features: &[&str]) -> Value {
        json!({ "name": name, "kind": kind, "features": features, "req": "*", "optional": false, "uses_default_features": true })
    }

    fn faults(folder: &str, dependencies: &[Value], features: Value) -> Vec<String> {
        let package = json!({
            "name": format!("fulmen-{folder}"),
            "manifest_path": format!("/repo/crates/{folder}/Cargo.toml"),
            "dependencies": dependencies,
            "features": features,
            "id": "", "version": "0.1.0", "targets": [],
        });
        super::faults(&serde_json::from_value(package).unwrap(), Path::new("/repo"))
    }

    #[test]
    fn a_dependency_across_layers_fails_unless_it_is_for_tests() {
        let dependencies =
            [on(CORE, None, &[]), on("fulmen-callbacks", None, &[]), on("fulmen-cpu", Some("dev"), &[])];
        let found = faults("strategies", &dependencies, json!({}));
        assert_eq!(found, ["fulmen-strategies must not depend on fulmen-callbacks"]);
    }

    #[test]
    fn a_backend_in_core_fails_however_it_is_named() {
        let dependencies = [
            on("burn", None, &["std", "cuda"]),
            on("burn-tch", None, &[]),
            on("burn", Some("dev"), &["flex"]),
        ];
        let found = faults("core", &dependencies, json!({ "gpu": ["burn/wgpu"] }));
        let expected = ["cuda", "tch", "wgpu"].map(|name| format!("{CORE} must not name the backend {name}"));
        assert_eq!(found, expected);
    }

    #[test]
    fn only_the_crate_that_names_accelerators_may_depend_on_one() {
        let dependencies = [on("fulmen-cpu", None, &[])];
        assert!(faults("accelerators", &dependencies, json!({})).is_empty());
        assert_eq!(faults("accelerators/wgpu", &dependencies, json!({})).len(), 1);
    }

    #[test]
    fn a_new_crate_must_be_given_a_layer() {
        assert!(faults("plugins", &[], json!({}))[0].starts_with("fulmen-plugins is in no layer"));
    }
}
