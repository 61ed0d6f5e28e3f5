//! Which device each stage, and so each parameter, lives on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use super::{AnyStages, balance};
use crate::error::{Result, refuse};
use crate::model::{ParamInfo, Parameter};
use crate::options::{Balance, Options};
use crate::pattern::matches;
use crate::suggest::suggest;

#[derive(Default)]
pub(crate) struct Placement {
    /// The device of each stage.
    devices: Vec<usize>,
    /// The stages that use each parameter. It lives on the device of the first.
    users: HashMap<String, BTreeSet<usize>>,
    /// The size of each stage's weights.
    bytes: Vec<f64>,
    /// The memory of each device, where it is known.
    capacities: Vec<Option<u64>>,
}

impl Placement {
    pub(crate) fn new(
        stages: Option<&AnyStages>,
        tensors: &[ParamInfo],
        options: &Options,
        capacities: &[Option<u64>],
    ) -> Result<Self> {
        let Some(stages) = stages.filter(|stages| stages.len() > 0) else {
            refuse!(
                "strategy = `{}` needs the model in stages; implement `Task::configure_stages`, or choose \
                 `ddp` or `sharded`",
                options.strategy
            );
        };
        let users = assign(stages, tensors)?;
        let mut bytes = vec![0.0; stages.len()];
        let mut seen = HashSet::new();
        for tensor in tensors.iter().filter(|tensor| seen.insert(tensor.id)) {
            let size = options.precision.weight_bytes(tensor.elements) as f64;
            users[&tensor.path].iter().for_each(|&stage| bytes[stage] += size);
        }
        let names = || (0..stages.len()).map(|stage| stages.name(stage)).collect::<Vec<_>>().join("`, `");
        let balance = match &options.pipeline_balance {
            Some(Balance::Stages(counts)) if counts.iter().sum::<usize>() == stages.len() => counts.clone(),
            Some(Balance::Stages(counts)) => refuse!(
                "pipeline_balance = {counts:?} places {} stages; make it add up to the model's {}: `{}`",
                counts.iter().sum::<usize>(),
                stages.len(),
                names()
            ),
            _ if capacities.len() > stages.len() => refuse!(
                "a pipeline of {} devices needs as many stages, and the model has {1}: `{2}`; cut it finer, \
                 or give at most {1} as devices or pipeline_devices",
                capacities.len(),
                stages.len(),
                names()
            ),
            _ => balance::even(&bytes, capacities.len()),
        };
        let placement =
            Self { devices: device_of_each_stage(&balance), users, bytes, capacities: capacities.to_vec() };
        if let Some((device, needed, capacity)) = placement.over_capacity(&balance) {
            let own = placement.stages_on(device);
            refuse!(
                "the stages `{}` to `{}` have {needed} bytes of weights, and device {device} holds {capacity}; \
                 add devices, or change pipeline_balance from {balance:?}",
                stages.name(own.start),
                stages.name(own.end - 1)
            );
        }
        Ok(placement)
    }

    /// Running statistics are updated in place, so a copy on another device would diverge.
    pub(crate) fn require_unshared_buffers(&self, parameters: &[Parameter]) -> Result<()> {
        let is_shared = |path: &&str| self.users.get(*path).is_some_and(|users| users.len() > 1);
        match parameters.iter().filter(|it| it.is_buffer()).map(Parameter::path).find(is_shared) {
            Some(path) => refuse!(
                "several stages share the running statistic `{path}`; give each its own layer, or choose `ddp` or \
                 `sharded`"
            ),
            None => Ok(()),
        }
    }

    /// The first device that cannot hold its stages' weights, with the bytes that it needs and has.
    fn over_capacity(&self, balance: &[usize]) -> Option<(usize, u64, u64)> {
        let mut bytes = self.bytes.iter();
        balance.iter().zip(&self.capacities).enumerate().find_map(|(device, (&stages, capacity))| {
            let needed = bytes.by_ref().take(stages).sum::<f64>() as u64;
            capacity.filter(|&capacity| needed > capacity).map(|capacity| (device, needed, capacity))
        })
    }

    /// Reassigns the stages so that all devices take a similar time, unless the weights would not fit.
    pub(crate) fn balance_by(&mut self, times: &[Duration]) {
        let costs: Vec<_> = times.iter().map(Duration::as_secs_f64).collect();
        let balance = balance::even(&costs, self.capacities.len());
        if self.over_capacity(&balance).is_none() {
            self.devices = device_of_each_stage(&balance);
        }
    }

    /// The number of stages on each device.
    pub(crate) fn balance(&self) -> Vec<usize> {
        self.devices.chunk_by(|a, b| a == b).map(<[_]>::len).collect()
    }

    pub(crate) fn stages_on(&self, device: usize) -> Range<usize> {
        self.devices.partition_point(|&other| other < device)
            ..self.devices.partition_point(|&other| other <= device)
    }

    /// A path that the model did not have at the start counts as the first stage's.
    pub(crate) fn stage_of(&self, path: &str) -> usize {
        self.users.get(path).and_then(BTreeSet::first).copied().unwrap_or(0)
    }

    pub(crate) fn is_used_by(&self, path: &str, stage: usize) -> bool {
        self.users.get(path).map_or(stage == 0, |users| users.contains(&stage))
    }

    pub(crate) fn device_of(&self, path: &str) -> usize {
        self.devices[self.stage_of(path)]
    }
}

fn device_of_each_stage(balance: &[usize]) -> Vec<usize> {
    balance.iter().enumerate().flat_map(|(device, &stages)| vec![device; stages]).collect()
}

/// Each path must have exactly one owner. A tied weight is used by the owners of all its paths.
fn assign(stages: &AnyStages, tensors: &[ParamInfo]) -> Result<HashMap<String, BTreeSet<usize>>> {
    let paths = || tensors.iter().map(|tensor| tensor.path.as_str());
    if let Some(unused) = stages.patterns().find(|pattern| !paths().any(|path| matches(pattern, path))) {
        let mut modules: Vec<_> =
            paths().map(|path| path.rsplit_once('.').map_or(path, |cut| cut.0)).collect();
        modules.dedup();
        refuse!("the stage pattern `{unused}` matches no parameter; {}", suggest(unused, modules));
    }
    let mut users: HashMap<_, BTreeSet<_>> = HashMap::new();
    for ParamInfo { path, id, .. } in tensors {
        let stage = match stages.owners(path).collect::<Vec<_>>()[..] {
            [] => refuse!("`{path}` belongs to no stage; give it to one with `owning`"),
            [stage] => stage,
            [one, other, ..] => refuse!(
                "`{path}` belongs to both the stages `{}` and `{}`; narrow their patterns, or let one use it with `sharing`",
                stages.name(one),
                stages.name(other)
            ),
        };
        users.entry(id).or_default().extend(stages.sharers(path).chain([stage]));
    }
    Ok(tensors.iter().map(|tensor| (tensor.path.clone(), users[&tensor.id].clone())).collect())
}
