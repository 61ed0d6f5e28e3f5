//! The trainer's options, as one plain value that a configuration file can hold.

mod check;
mod pipeline;
mod values;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use check::{MOST_ITEMS, MOST_PARTS};
pub use pipeline::{Balance, Recompute};
use serde::{Deserialize, Serialize};
pub use values::{Batches, ClipAlgorithm, Devices, Resume, ValInterval};

pub use crate::precision::Precision;
use crate::{Bound, Span, Stage};

/// The options that the first release did not have. A program may already use such a name for a flag or a
/// hyperparameter of its own, and keeps it.
#[doc(hidden)]
pub const LATER_OPTIONS: [&str; 7] = [
    "auto_micro_batches",
    "bucket_cap_mb",
    "checkpoint_frozen_weights",
    "gather_model",
    "min_ranks",
    "sync_batchnorm",
    "validate_at_end",
];

/// Everything about a trainer that is data. The names are Lightning's wherever it has the option.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The kind of hardware, by name.
    pub accelerator: String,
    /// The devices on each node.
    pub devices: Devices,
    /// Nodes in the job.
    pub num_nodes: usize,
    /// How training is spread over the devices, by name.
    pub strategy: String,
    /// How long a rank waits for the others before the job fails. The default is 30 minutes.
    pub collective_timeout: Option<Span>,
    /// Goes on while at least so many processes live, with the same global batch, and lets new ones join. The
    /// default is that the job ends with any of them.
    pub min_ranks: Option<usize>,
    /// The devices in one pipeline. The default is all of a node's; with fewer, each pipeline is a process,
    /// and they train together as under `ddp`.
    pub pipeline_devices: Option<usize>,
    /// How the stages are placed on a pipeline's devices. The default is by size.
    pub pipeline_balance: Option<Balance>,
    /// The parts that each batch is cut into to flow through a pipeline. The default is four a device.
    pub pipeline_chunks: Option<usize>,
    /// For which chunks a pipeline runs the forward pass twice, to keep less. The default is none.
    pub pipeline_recompute: Option<Recompute>,
    /// The float types that the model computes in and is kept in.
    pub precision: Precision,
    /// Rounds each update of a 16-bit weight up or down at random, without bias, so that updates
    /// smaller than the weight's last bit still add up.
    pub stochastic_rounding: bool,
    /// Recomputes activations in the backward pass, in place of keeping them: those of each block that the model
    /// wraps in `ops::recomputable`, and the cheap ones among burn's own operations.
    pub activation_checkpointing: bool,
    /// Makes batch norm take the statistics of all devices' micro-batches together. The model must call its
    /// layers with `tuned`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sync_batchnorm: bool,
    /// The MiB of gradients that the ranks sum at a time, beside the backward pass. The default is 25, and with 0
    /// nothing overlaps. Under `fsdp`, small blocks are joined up to this size.
    pub bucket_cap_mb: Option<f64>,
    /// Under `fsdp`, whether `fit` returns the whole model on every rank. The default is that it does up to 64 MiB.
    pub gather_model: Option<bool>,
    /// The source of all randomness: initial weights, data order, transforms and dropout.
    pub seed: u64,

    /// Stops after this many epochs. With no limit of any kind, it is 1000.
    pub max_epochs: Option<Bound>,
    /// Stops after this many global batches.
    pub max_steps: Option<Bound>,
    /// Stops after this much time in `fit`, summed over resumes.
    pub max_time: Option<Span>,
    /// Stops after a budget in any unit, such as `1000000 tokens`.
    pub stop_after: Option<Span>,
    /// A hook's request to stop waits until this many epochs have finished.
    pub min_epochs: u64,
    /// A hook's request to stop waits until this many steps have finished.
    pub min_steps: u64,

    /// Items that each process takes at once. It overrides every loader's own batch size.
    pub batch_size: Option<usize>,
    /// Items behind one update, whatever the hardware. The batch size then only caps a process's
    /// share at one time, and a "batch" in the other options means a global batch.
    pub global_batch_size: Option<usize>,
    /// Batches behind one update. With `global_batch_size`, the least number of parts to cut it into.
    pub accumulate_grad_batches: usize,
    /// When a device runs out of memory, halves the micro-batches and repeats the step with the same global batch.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto_micro_batches: bool,
    /// The limit on gradients, applied to the global batch's mean.
    pub gradient_clip_val: Option<f64>,
    /// What that limit applies to.
    pub gradient_clip_algorithm: ClipAlgorithm,

    /// The part of each training epoch that runs.
    pub limit_train_batches: Option<Batches>,
    /// The part of each validation loader that runs; 0 turns validation off.
    pub limit_val_batches: Option<Batches>,
    /// The part of each test loader that runs.
    pub limit_test_batches: Option<Batches>,
    /// The part of each prediction loader that runs.
    pub limit_predict_batches: Option<Batches>,
    /// When to validate. The default is the end of the epoch.
    pub val_check_interval: Option<ValInterval>,
    /// Validates only in every nth epoch.
    pub check_val_every_n_epoch: u64,
    /// Validates once more when `fit` stops between two validations, so that its scores are its last step's.
    pub validate_at_end: bool,
    /// Validation batches that run before a fresh `fit`, to fail early.
    pub num_sanity_val_steps: Bound,
    /// Runs this many batches of each stage and writes nothing; 0 is off.
    #[serde(deserialize_with = "values::count_or_switch")]
    pub fast_dev_run: u64,
    /// Trains and validates on only the first part of each loader, unshuffled and the same every epoch.
    pub overfit_batches: Option<Batches>,
    /// Checks the loss, gradients and weights at each step, and names the first that is not finite.
    pub detect_anomaly: bool,
    /// Whether `predict` collects its rows. Turn it off when a callback writes more than fits in memory.
    pub return_predictions: bool,

    /// Steps between two reads of the logged values from the device.
    pub log_every_n_steps: u64,
    /// The folder in which each run gets a `version_N` folder of its own.
    pub default_root_dir: PathBuf,
    /// The run folder itself, in place of a numbered one. With the feature `object-store` it may be in a bucket.
    pub run_dir: Option<PathBuf>,
    /// The checkpoint that `fit` continues from.
    pub resume: Option<Resume>,
    /// Also saves `checkpoints/last` at every nth step.
    pub checkpoint_every_n_steps: Option<u64>,
    /// Whether checkpoints hold the frozen weights that are still as `configure_model` built them. If not, they
    /// hold fingerprints, and open only on a model with the same weights. That suits LoRA.
    pub checkpoint_frozen_weights: bool,
    /// Whether checkpoints are written. A run that stops then always leaves `checkpoints/last`.
    pub enable_checkpointing: bool,
    /// Whether the loggers run.
    pub enable_logging: bool,
    /// Whether the default progress bar is added.
    pub enable_progress_bar: bool,
    /// Whether the default model summary is added.
    pub enable_model_summary: bool,
    /// Whether SIGTERM, SIGINT, SIGHUP and SIGUSR1 make `fit` save and stop at the end of the step.
    pub enable_signal_handling: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            accelerator: "auto".to_owned(),
            devices: Devices::Auto,
            num_nodes: 1,
            strategy: "auto".to_owned(),
            collective_timeout: None,
            min_ranks: None,
            pipeline_devices: None,
            pipeline_balance: None,
            pipeline_chunks: None,
            pipeline_recompute: None,
            precision: Precision::True32,
            stochastic_rounding: false,
            activation_checkpointing: false,
            sync_batchnorm: false,
            bucket_cap_mb: None,
            gather_model: None,
            seed: 0,
            max_epochs: None,
            max_steps: None,
            max_time: None,
            stop_after: None,
            min_epochs: 0,
            min_steps: 0,
            batch_size: None,
            global_batch_size: None,
            accumulate_grad_batches: 1,
            auto_micro_batches: false,
            gradient_clip_val: None,
            gradient_clip_algorithm: ClipAlgorithm::Norm,
            limit_train_batches: None,
            limit_val_batches: None,
            limit_test_batches: None,
            limit_predict_batches: None,
            val_check_interval: None,
            check_val_every_n_epoch: 1,
            validate_at_end: false,
            num_sanity_val_steps: Bound::Finite(2),
            fast_dev_run: 0,
            overfit_batches: None,
            detect_anomaly: false,
            return_predictions: true,
            log_every_n_steps: 50,
            default_root_dir: PathBuf::from("runs"),
            run_dir: None,
            resume: None,
            checkpoint_every_n_steps: None,
            checkpoint_frozen_weights: true,
            enable_checkpointing: true,
            enable_logging: true,
            enable_progress_bar: true,
            enable_model_summary: true,
            enable_signal_handling: true,
        }
    }
}

impl Options {
    /// `collective_timeout`, or its default.
    pub fn resolved_collective_timeout(&self) -> Duration {
        match self.collective_timeout {
            Some(Span::Time(timeout)) => timeout,
            _ => Duration::from_secs(30 * 60),
        }
    }

    /// Spells out the two debugging shorthands in terms of the other options.
    pub(crate) fn expanded(mut self) -> Self {
        if let Some(part) = self.overfit_batches {
            self.limit_train_batches = Some(part);
            self.limit_val_batches = Some(part);
        }
        if self.fast_dev_run == 0 {
            return self;
        }
        let batches = Some(Batches::Count(self.fast_dev_run));
        Self {
            max_epochs: Some(Bound::Finite(1)),
            max_steps: None,
            max_time: None,
            stop_after: None,
            limit_train_batches: batches,
            limit_val_batches: batches,
            limit_test_batches: batches,
            limit_predict_batches: batches,
            val_check_interval: None,
            check_val_every_n_epoch: 1,
            num_sanity_val_steps: Bound::Finite(0),
            run_dir: None,
            resume: None,
            enable_checkpointing: false,
            enable_logging: false,
            ..self
        }
    }

    pub(crate) fn bucket_bytes(&self) -> usize {
        (self.bucket_cap_mb.unwrap_or(25.0) * f64::from(1 << 20)) as usize
    }

    pub(crate) fn overlaps(&self) -> bool {
        self.bucket_cap_mb != Some(0.0)
    }

    pub(crate) fn omits_frozen_weights(&self) -> bool {
        self.enable_checkpointing && !self.checkpoint_frozen_weights
    }

    pub(crate) fn overfits(&self, stage: Stage) -> bool {
        self.overfit_batches.is_some() && matches!(stage, Stage::Fit | Stage::Validate)
    }

    pub(crate) fn epoch_limit(&self) -> Bound {
        let has_other_limit =
            self.max_steps.is_some() || self.max_time.is_some() || self.stop_after.is_some();
        self.max_epochs.unwrap_or(if has_other_limit { Bound::Unbounded } else { Bound::Finite(1000) })
    }

    pub(crate) fn step_limit(&self) -> Bound {
        self.max_steps.unwrap_or(Bound::Unbounded)
    }

    /// Every limit on training, in the order that they are reported.
    pub(crate) fn limits(&self) -> Vec<Span> {
        let counted =
            [self.step_limit().finite().map(Span::Steps), self.epoch_limit().finite().map(Span::Epochs)];
        counted.into_iter().chain([self.stop_after.clone(), self.max_time.clone()]).flatten().collect()
    }
}
