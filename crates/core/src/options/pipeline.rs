//! The options of a pipeline.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value as Written;

use super::values::{expected, numbers_in};
use super::{MOST_PARTS, Options};
use crate::error::{Result, refuse};

/// How a model's stages are placed on a pipeline's devices. It never changes the result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// So that the devices hold similar amounts of weights.
    Size,
    /// By size at first, and from the third step by the time that each stage took in the second.
    Time,
    /// So many stages on each device. As text it is `3,1`.
    Stages(Vec<usize>),
}

impl<const N: usize> From<[usize; N]> for Balance {
    fn from(stages: [usize; N]) -> Self {
        Self::Stages(stages.to_vec())
    }
}

impl Serialize for Balance {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Size => "size".serialize(serializer),
            Self::Time => "time".serialize(serializer),
            Self::Stages(stages) => stages.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Balance {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Written::deserialize(deserializer)?;
        let balance = match &written {
            Written::String(text) if text == "size" => Some(Self::Size),
            Written::String(text) if text == "time" => Some(Self::Time),
            Written::String(text) => numbers_in(text).map(Self::Stages),
            Written::Integer(stages) => (*stages).try_into().ok().map(|stages| Self::Stages(vec![stages])),
            list => list.clone().try_into().ok().map(Self::Stages),
        };
        balance
            .ok_or_else(|| expected("`size`, `time`, or the stages on each device such as `3,1`", &written))
    }
}

/// For which chunks a stage keeps only its input, and runs again for the backward pass. The second run
/// has the same dropout masks and leaves batch norm's statistics alone, so the result is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias = "activation_checkpointing")]
pub enum Recompute {
    /// Every chunk.
    Always,
    /// All but a batch's last, whose backward pass the whole pipeline waits for.
    ExceptLast,
    /// None.
    Never,
}

impl Options {
    /// The name of the first of a pipeline's options that is set.
    pub(crate) fn first_pipeline_option(&self) -> Option<&'static str> {
        let given = [
            ("pipeline_devices", self.pipeline_devices.is_some()),
            ("pipeline_balance", self.pipeline_balance.is_some()),
            ("pipeline_chunks", self.pipeline_chunks.is_some()),
            ("pipeline_recompute", self.pipeline_recompute.is_some()),
        ];
        given.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
    }

    pub(crate) fn check_pipeline_balance(&self, devices: usize) -> Result<()> {
        let Some(Balance::Stages(stages)) = &self.pipeline_balance else { return Ok(()) };
        if stages.len() != devices {
            refuse!(
                "pipeline_balance = {stages:?} is for {} devices, and a pipeline has {devices}; give a number for \
                 each, or change devices or pipeline_devices",
                stages.len()
            );
        }
        if stages.iter().any(|&count| !(1..=MOST_PARTS).contains(&(count as u64))) {
            refuse!(
                "pipeline_balance = {stages:?} is out of range; give each device 1 to {MOST_PARTS} stages"
            );
        }
        Ok(())
    }
}
