//! The checks that need more than a Rust toolchain.

use crate::api::{self, Crates, Mode};
use crate::gpu::WITH_LLVM;
use crate::shell::Shell;

pub(crate) struct Optional {
    pub(crate) name: &'static str,
    /// A command that succeeds when the tools are present. Its first line goes into the report.
    pub(crate) probe: &'static [&'static str],
    pub(crate) action: Action,
}

pub(crate) enum Action {
    /// Runs these commands.
    Commands(&'static [&'static [&'static str]]),
    /// Calls this function.
    Call(fn(&Shell) -> anyhow::Result<()>),
    /// Runs the ignored tests that have one of these in their full name.
    Tests(&'static [&'static str]),
    /// Changes how other checks run.
    Assists,
}

/// Prints the versions of the Python packages that follow it, without the seconds that imports take.
const VERSIONS: &str =
    "import sys, importlib.metadata as m; print(*(f'{name} {m.version(name)}' for name in sys.argv[1:]))";
const RESNET_18: &str = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/config.json";
/// Without Debian's LLVM a build with CUDA downloads burn's, which only a CI job does unasked.
const HAS_LLVM: &[&str] =
    &["sh", "-c", "llvm-config-22 --version || { test \"$CI\" = true && echo downloaded; }"];

#[rustfmt::skip]
pub(crate) const BUILD_LAZY: &[&str] = &[
    "cargo", "build", "--workspace", "--locked", "--features=tpu,ipu", "--profile=gpu",
    "--example=classify", "--example=transformer",
];

pub(crate) const BUILD_WGPU: &[&str] =
    &["cargo", "build", "--workspace", "--locked", "--features=wgpu", "--profile=gpu", "--example=classify"];

pub(crate) const JUNIT: &str = "junit";
pub(crate) const GLOO: &str = "gloo";
pub(crate) const MPI: &str = "mpi";

#[rustfmt::skip]
pub(crate) const OPTIONAL: &[Optional] = &[
    Optional {
        name: "ruff",
        probe: &["ruff", "--version"],
        action: Action::Commands(&[&["ruff", "check"], &["ruff", "format", "--check"]]),
    },
    Optional {
        name: "mypy",
        probe: &["mypy", "--version"],
        action: Action::Commands(&[&["mypy"]]),
    },
    Optional {
        name: "actionlint",
        probe: &["actionlint", "-version"],
        action: Action::Commands(&[&["actionlint"]]),
    },
    Optional {
        name: JUNIT,
        probe: &["cargo", "nextest", "--version"],
        action: Action::Assists,
    },
    Optional {
        name: MPI,
        // The bindings are generated at build time, by libclang.
        probe: &["sh", "-c", "mpirun --version && mpicc -show && /sbin/ldconfig -p | grep -q 'libclang[-.][0-9s]'"],
        action: Action::Tests(&["with_mpi", "::mpi::", "mpirun"]),
    },
    Optional {
        name: GLOO,
        probe: &["sh", "-c", "echo '#include <gloo/config.h>' | c++ -E -dM -x c++ - | grep GLOO_VERSION_MINOR"],
        action: Action::Tests(&["with_hosts"]),
    },
    Optional {
        name: "namespaces",
        probe: &["scripts/hosts.sh", "1", "ip", "-Version"],
        action: Action::Tests(&["with_hosts", "with_seaweedfs"]),
    },
    Optional {
        name: "seaweedfs",
        probe: &["weed", "version"],
        action: Action::Tests(&["with_seaweedfs"]),
    },
    Optional {
        name: "wgpu",
        probe: &["sh", "-c", "/sbin/ldconfig -p | grep -q libvulkan.so.1 && ls /usr/share/vulkan/icd.d/lvp_icd*.json"],
        // A profile of its own keeps this second build of burn unoptimized, and apart from the first.
        action: Action::Commands(&[
            BUILD_WGPU,
            &["cargo", "test", "--workspace", "--locked", "--features=wgpu", "--profile=gpu", "--test=wgpu"],
            &["cargo", "test", "--workspace", "--locked", "--features=wgpu", "--profile=gpu", "--lib", "adapters::"],
        ]),
    },
    Optional {
        name: "lazy",
        probe: &["sh", "-c", "ls \"$FULMEN_PJRT_PLUGIN\""],
        action: Action::Commands(&[
            BUILD_LAZY,
            &["cargo", "test", "--workspace", "--locked", "--features=tpu,ipu", "--profile=gpu", "--test=lazy"],
            &["cargo", "test", "--workspace", "--locked", "--features=tpu,ipu", "--profile=gpu", "--lib", "--", "pjrt::", "profile::", "nvidia::", "hardware::"],
        ]),
    },
    Optional {
        name: "gpu-lints",
        probe: HAS_LLVM,
        action: Action::Commands(&[
            &[WITH_LLVM, "cargo", "clippy", "--workspace", "--locked", "--features=cuda,wgpu,tpu,ipu,burn-train", "--profile=gpu", "--all-targets", "--", "-Dwarnings"],
        ]),
    },
    Optional {
        name: "gpu-api",
        probe: HAS_LLVM,
        action: Action::Call(|shell| api::run(shell, Crates::Accelerators, Mode::Check)),
    },
    Optional {
        name: "tmux",
        probe: &["tmux", "-V"],
        action: Action::Tests(&["with_tmux", "a_terminal_gets_a_live_bar"]),
    },
    Optional {
        name: "tmpfs",
        probe: &["unshare", "--map-root-user", "--mount", "sh", "-c", "mount -t tmpfs tmpfs /tmp && unshare --version"],
        action: Action::Tests(&["with_unshare"]),
    },
    Optional {
        name: "tensorboard",
        probe: &["python3", "-c", VERSIONS, "tensorboard"],
        action: Action::Tests(&["with_tensorboard"]),
    },
    Optional {
        name: "mlflow",
        probe: &["python3", "-c", VERSIONS, "mlflow"],
        action: Action::Tests(&["with_mlflow"]),
    },
    Optional {
        name: "wandb",
        probe: &["python3", "-c", VERSIONS, "wandb", "pillow"],
        action: Action::Tests(&["with_wandb"]),
    },
    Optional {
        name: "pytorch",
        probe: &["python3", "-c", VERSIONS, "torch", "safetensors", "numpy"],
        action: Action::Tests(&["with_pytorch", "torchrun"]),
    },
    Optional {
        name: "transformers",
        probe: &["python3", "-c", VERSIONS, "transformers", "peft", "torch"],
        action: Action::Tests(&["with_transformers"]),
    },
    Optional {
        name: "resnet18",
        probe: &["curl", "-fsL", "-m30", "--retry", "2", "-o/dev/null", "-w", "reachable", RESNET_18],
        action: Action::Tests(&["with_resnet18"]),
    },
];

/// Tests that need root for SLURM, or for MPI across namespaces, even if a filter above matches them.
pub(crate) const CLUSTER_TESTS: &[&str] =
    &["launchers::with_mpi::", "slurm", "srun", "namespace", "requeues", "two_hosts"];
