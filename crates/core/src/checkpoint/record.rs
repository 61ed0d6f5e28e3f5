//! What a checkpoint holds besides the weights: `state.json`, and the tensors that it refers to.

use std::collections::BTreeMap;

use burn::store::burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use crate::data::{Bookmarks, DataSize};
use crate::media::Media;
use crate::metrics::{Metrics, Parts};
use crate::optim::SavedPhase;
use crate::overrides::Overrides;
use crate::requests::{Label, Requests, StopRequest};
use crate::state::SavedState;
use crate::weights::{Fingerprints, Translation};
use crate::{Progress, codec};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The format's version, unless it is 1. The manifest has it too, but no checksum of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<u64>,
    /// Counts the saves of a run folder. Steps cannot order them: a run may resume from an old one.
    pub(crate) sequence: u64,
    /// The names that this save is published under, and the ones that it removes afterwards.
    pub(crate) names: Vec<String>,
    pub(crate) supersedes: Vec<String>,
    /// Whether a resumed run equals an unbroken one: not for weights alone, or after an error.
    pub(crate) is_exact: bool,
    pub(crate) progress: Progress,
    pub(crate) run: Option<RunState>,
    /// The numbers in the optimizers' state, such as Adam's step count.
    #[serde(with = "codec::exact")]
    pub(crate) scalars: BTreeMap<String, Scalar>,
    pub(crate) pytorch: Translation,
    /// The frozen weights that are not saved.
    #[serde(default, skip_serializing_if = "Fingerprints::is_empty")]
    pub(crate) omitted: Fingerprints,
    /// Under `fsdp`, how many ranks have written shards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ranks: Option<usize>,
    /// The whole shape of each weight that is saved in shards.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) sharded: BTreeMap<String, Vec<usize>>,
    /// By name.
    #[serde(default, with = "codec::exact", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) labels: BTreeMap<String, Label>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunState {
    pub(crate) seed: u64,
    pub(crate) training_data: DataSize,
    pub(crate) frozen: Vec<String>,
    pub(crate) phases: Vec<SavedPhase>,
    pub(crate) callbacks: BTreeMap<String, SavedState>,
    #[serde(with = "codec::exact")]
    pub(crate) metrics: Metrics,
    #[serde(with = "codec::exact")]
    pub(crate) epoch_sums: Parts,
    /// The first of `stop_requests`, without its owner.
    pub(crate) stop_request: Option<String>,
    pub(crate) epoch_has_started: bool,
    pub(crate) has_validated: bool,

    // The first release saved none of the following.
    pub(crate) validated_at: Option<u64>,
    pub(crate) planned_steps: Option<u64>,
    pub(crate) settings: Option<Settings>,
    #[serde(default, skip_serializing_if = "Fingerprints::is_empty")]
    pub(crate) constants: Fingerprints,
    /// The keys of all callbacks, with or without state.
    pub(crate) listeners: Option<Vec<String>>,
    pub(crate) overrides: Option<Overrides>,
    pub(crate) stop_requests: Option<Vec<StopRequest>>,
    #[serde(default, with = "codec::exact", skip_serializing_if = "Option::is_none")]
    pub(crate) unfinished: Option<UnfinishedStep>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gradient_sync: Option<SavedSync>,
    /// The `phases` of each rank after the first, if the ranks train independently.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) other_ranks: Vec<Vec<SavedPhase>>,
    /// How often `auto_micro_batches` has halved the micro-batches, if at all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) halvings: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_given_up_overlap: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) data_fingerprint: Option<String>,
    #[serde(default, skip_serializing_if = "Bookmarks::is_empty")]
    pub(crate) bookmarks: Bookmarks,
}

/// The settings that affect a run's result but that a resume may change, as text.
pub(crate) type Settings = BTreeMap<String, String>;

/// The state of a gradient sync that has any.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedSync {
    pub(crate) name: String,
    pub(crate) state: SavedState,
}

/// A step whose validation a signal cut short. It has trained, and has yet to validate and to be recorded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UnfinishedStep {
    pub(crate) before: Progress,
    pub(crate) loss: Option<f64>,
    pub(crate) updated: bool,
    pub(crate) ends_epoch: bool,
    pub(crate) values: Vec<(String, f64)>,
    pub(crate) media: Vec<(String, Media)>,
    pub(crate) requests: Requests,
}

impl UnfinishedStep {
    /// Keeps the step's saves and removals for when it is finished.
    pub(crate) fn postpone(&mut self, requests: &mut Requests) {
        let now = Requests { may_have_diverged: requests.may_have_diverged, ..Requests::default() };
        let later = Requests { signal: None, ..std::mem::replace(requests, now) };
        self.requests = std::mem::take(&mut self.requests).merge(later);
    }
}
