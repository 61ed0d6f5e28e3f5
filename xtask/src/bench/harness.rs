//! What a comparison needs: the programs of both sides, their data, and a way to time them.

use std::path::{self, Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Arguments, corpus, median};
use crate::shell::{self, Shell};
use crate::{programs, setup};

const PEERS: &str = "benches/peers/requirements.txt";
const DEBIAN_IMAGES: &str = "/usr/share/datasets/fashion-mnist";

/// One set of packages and features for every benchmark on the CPU, so that burn is built once.
#[rustfmt::skip]
pub(super) const BUILD: &[&str] = &[
    "cargo", "build", "--release", "--locked", "--package=fulmen", "--package=fulmen-benches",
    "--features=fulmen-benches/burn-train,fulmen-benches/models", "--bin=workload",
];

#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub(super) name: &'static str,
    pub(super) steps: u32,
    pub(super) is_pretrained: bool,
}

impl Workload {
    const fn small(name: &'static str, steps: u32) -> Self {
        Self { name, steps, is_pretrained: false }
    }

    const fn pretrained(name: &'static str, steps: u32) -> Self {
        Self { name, steps, is_pretrained: true }
    }
}

pub(super) const WORKLOADS: [Workload; 10] = [
    Workload::small("overhead", 4000),
    Workload::small("mlp", 600),
    Workload::small("cnn", 100),
    Workload::small("gpt", 12),
    Workload::small("fairscale", 40),
    Workload::pretrained("gpt2", 5),
    Workload::pretrained("llama", 5),
    Workload::pretrained("lora", 5),
    Workload::pretrained("bert", 8),
    Workload::pretrained("resnet", 8),
];

/// The last line that either side prints.
#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Timing {
    pub(super) ms_per_step: f64,
    pub(super) last_loss: f64,
    #[serde(default)]
    pub(super) first_step_s: f64,
    #[serde(default)]
    pub(super) peak_rss_mib: f64,
    /// The work of the matrix products and convolutions, which the peer of a pretrained workload counts.
    #[serde(default)]
    pub(super) gflop_per_step: f64,
}

impl Timing {
    pub(super) fn of(shell: &Shell, words: &[&str]) -> Result<Self> {
        let printed = shell.read(words)?;
        serde_json::from_str(printed.lines().last().unwrap_or_default())
            .with_context(|| format!("`{}` printed no timing:\n{printed}", words.join(" ")))
    }

    pub(super) fn median(rounds: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(rounds.iter().map(figure));
        Self {
            ms_per_step: of(|round| round.ms_per_step),
            last_loss: of(|round| round.last_loss),
            first_step_s: of(|round| round.first_step_s),
            peak_rss_mib: of(|round| round.peak_rss_mib),
            gflop_per_step: of(|round| round.gflop_per_step),
        }
    }
}

/// The GFLOP/s of all cores on nothing but multiply-adds.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Peak {
    pub(super) f32: f64,
    pub(super) bf16: f64,
}

/// One side's time over another's, round by round.
pub(super) struct Ratio(Vec<f64>);

impl Ratio {
    pub(super) fn of(over: &[Timing], under: &[Timing]) -> Self {
        Self(over.iter().zip(under).map(|(over, under)| over.ms_per_step / under.ms_per_step).collect())
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratios = || self.0.iter().copied();
        let (least, most) = (ratios().fold(f64::INFINITY, f64::min), ratios().fold(0.0, f64::max));
        write!(f, "{:.2} ({least:.2}–{most:.2})", median(ratios()))
    }
}

pub(super) struct Harness<'a> {
    shell: &'a Shell,
    pub(super) workloads: Vec<Workload>,
    small: PathBuf,
    pretrained: PathBuf,
    peak: PathBuf,
    python: PathBuf,
    text: PathBuf,
    images: PathBuf,
}

impl<'a> Harness<'a> {
    pub(super) fn new(shell: &'a Shell, arguments: &Arguments, more_flags: &[&str]) -> Result<Self> {
        let existing =
            |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
        let [text, images] =
            [&arguments.text, &arguments.images].map(|path| path.as_ref().map(existing).transpose());
        let (text, images) = (text?, images?);
        if images.is_none() {
            setup::debian_packages(shell, &["dataset-fashion-mnist"])?;
            ensure!(
                Path::new(DEBIAN_IMAGES).is_dir(),
                "there is no {DEBIAN_IMAGES}; give its files with --images"
            );
        }
        let python = peers(shell)?;
        let words = [BUILD, &["--bin=pretrained", "--bin=peak"], more_flags].concat();
        let [small, pretrained, peak] = programs::build(shell, &words, ["workload", "pretrained", "peak"])?;
        let text = text.map_or_else(|| corpus::write_beside(&small), Ok)?;
        let is_wanted = |workload: &Workload| {
            arguments.only.is_empty() || arguments.only.iter().any(|name| name == workload.name)
        };
        let workloads = WORKLOADS.into_iter().filter(is_wanted).collect();
        Ok(Self {
            shell,
            workloads,
            small,
            pretrained,
            peak,
            python,
            text,
            images: images.unwrap_or(DEBIAN_IMAGES.into()),
        })
    }

    pub(super) fn peak(&self) -> Result<Peak> {
        Ok(serde_json::from_str(&self.shell.read(&[&self.peak.to_string_lossy()])?)?)
    }

    /// Times the `workload` or the `pretrained` program of fulmen-benches.
    pub(super) fn ours(&self, workload: Workload, flags: &[&str]) -> Result<Timing> {
        let program = if workload.is_pretrained { &self.pretrained } else { &self.small };
        self.time(&[&program.to_string_lossy()], workload, flags)
    }

    /// Times one of the scripts in `benches/peers`.
    pub(super) fn peer(&self, script: &str, workload: Workload, flags: &[&str]) -> Result<Timing> {
        self.time(&[&self.python.to_string_lossy(), &format!("benches/peers/{script}")], workload, flags)
    }

    fn time(
        &self,
        program: &[&str],
        Workload { name, steps, .. }: Workload,
        flags: &[&str],
    ) -> Result<Timing> {
        let data = if matches!(name, "mlp" | "cnn" | "resnet") { &self.images } else { &self.text };
        Timing::of(
            self.shell,
            &[program, &[name, "--steps", &steps.to_string(), "--data", &data.to_string_lossy()], flags]
                .concat(),
        )
    }
}

/// The Python of a separate environment, so that the peers' packages never change what the tests run on.
fn peers(shell: &Shell) -> Result<PathBuf> {
    setup::python(shell)?;
    let folder = path::absolute(shell.cache.join("peers"))?;
    let python = folder.join("bin/python3");
    setup::install_once(&folder, &fs::read_to_string(shell.root.join(PEERS)).context(PEERS)?, || {
        shell::run(shell.command(&["python3", "-m", "venv", "--system-site-packages"]).arg(&folder))?;
        // fairscale's setup imports PyTorch.
        shell.run(&[
            &python.to_string_lossy(),
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-build-isolation",
            "-r",
            PEERS,
        ])
    })?;
    Ok(python)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_pairs_the_rounds_and_shows_their_range() {
        let rounds = |times: [f64; 3]| times.map(|ms_per_step| Timing { ms_per_step, ..Timing::default() });
        assert_eq!(
            Ratio::of(&rounds([8.0, 9.0, 30.0]), &rounds([2.0, 9.0, 10.0])).to_string(),
            "3.00 (1.00–4.00)"
        );
    }
}
