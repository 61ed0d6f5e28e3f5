//! Which device each stage, and so each parameter, lives on.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use super::{Chain, balance};
use crate::error::{Result, refuse};
use crate::internal::suggest;
use crate::model::{Sketch, matches};
use crate::options::{Balance, Options};

pub(crate) struct Placement {
    /// The device of each stage.
    devices: Vec<usize>,
    /// The stage of each path.
    stages: HashMap<String, usize>,
    /// The weights of each stage.
    bytes: Vec<f64>,
    /// The memory of each device, where it is known.
    capacities: Vec<Option<u64>>,
}

impl Placement {
    pub(crate) fn new(
        chain: Option<&Chain>,
        tensors: &[Sketch],
        options: &Options,
        capacities: &[Option<u64>],
    ) -> Result<Self> {
        let Some(chain) = chain.filter(|chain| chain.len() > 0) else {
            refuse!(
                "strategy = `{}` needs the model in stages; implement `Task::configure_stages`, or choose \
                 `ddp` or `sharded`",
                options.strategy
            );
        };
        let stages = assign(chain, tensors)?;
        let mut bytes = vec![0.0; chain.len()];
        for tensor in tensors {
            bytes[stages[&tensor.path]] += options.precision.weight_bytes(tensor.elements) as f64;
        }
        let names = || (0..chain.len()).map(|stage| chain.name(stage)).collect::<Vec<_>>().join("`, `");
        let balance = match &options.pipeline_balance {
            Some(Balance::Stages(counts)) if counts.iter().sum::<usize>() == chain.len() => counts.clone(),
            Some(Balance::Stages(counts)) => refuse!(
                "pipeline_balance = {counts:?} places {} stages; make it add up to the model's {}: `{}`",
                counts.iter().sum::<usize>(),
                chain.len(),
                names()
            ),
            _ if capacities.len() > chain.len() => refuse!(
                "a pipeline of {} devices needs as many stages, and the model has {1}: `{2}`; cut it finer, \
                 or give at most {1} as devices or pipeline_devices",
                capacities.len(),
                chain.len(),
                names()
            ),
            _ => balance::even(&bytes, capacities.len()),
        };
        let placement = Self { devices: spell_out(&balance), stages, bytes, capacities: capacities.to_vec() };
        if let Some((device, needed, capacity)) = placement.overfull(&balance) {
            let own = placement.stages_on(device);
            refuse!(
                "the stages `{}` to `{}` have {needed} bytes of weights, and device {device} holds {capacity}; \
                 add devices, or change pipeline_balance from {balance:?}",
                chain.name(own.start),
                chain.name(own.end - 1)
            );
        }
        Ok(placement)
    }

    /// The first device that cannot hold its stages' weights, with the bytes that it needs and has.
    fn overfull(&self, balance: &[usize]) -> Option<(usize, u64, u64)> {
        let mut bytes = self.bytes.iter();
        balance.iter().zip(&self.capacities).enumerate().find_map(|(device, (&stages, capacity))| {
            let needed = bytes.by_ref().take(stages).sum::<f64>() as u64;
            capacity.filter(|&capacity| needed > capacity).map(|capacity| (device, needed, capacity))
        })
    }

    /// Moves the borders so that each device's stages take a like time, if they would fit.
    pub(crate) fn balance_by(&mut self, times: &[Duration]) {
        let costs: Vec<_> = times.iter().map(Duration::as_secs_f64).collect();
        let balance = balance::even(&costs, self.capacities.len());
        if self.overfull(&balance).is_none() {
            self.devices = spell_out(&balance);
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
        self.stages.get(path).copied().unwrap_or(0)
    }

    pub(crate) fn device_of(&self, path: &str) -> usize {
        self.devices[self.stage_of(path)]
    }
}

fn spell_out(balance: &[usize]) -> Vec<usize> {
    balance.iter().enumerate().flat_map(|(device, &stages)| vec![device; stages]).collect()
}

/// Each tensor must belong to exactly one stage, under all of its paths.
fn assign(chain: &Chain, tensors: &[Sketch]) -> Result<HashMap<String, usize>> {
    let paths = || tensors.iter().map(|tensor| tensor.path.as_str());
    if let Some(unused) = chain.patterns().find(|pattern| !paths().any(|path| matches(pattern, path))) {
        let mut modules: Vec<_> =
            paths().map(|path| path.rsplit_once('.').map_or(path, |cut| cut.0)).collect();
        modules.dedup();
        refuse!("the stage pattern `{unused}` matches no parameter; {}", suggest(unused, modules));
    }
    let (mut stages, mut first_uses) = (HashMap::new(), HashMap::new());
    for Sketch { path, id, .. } in tensors {
        let stage = match chain.owners(path).collect::<Vec<_>>()[..] {
            [] => refuse!("`{path}` belongs to no stage; give it to one with `owning`"),
            [stage] => stage,
            [one, other, ..] => refuse!(
                "`{path}` belongs to both the stages `{}` and `{}`; narrow their patterns",
                chain.name(one),
                chain.name(other)
            ),
        };
        let (first_path, first_stage) = *first_uses.entry(id).or_insert((path, stage));
        if first_stage != stage {
            refuse!(
                "`{first_path}` and `{path}` are one weight, tied across the stages `{}` and `{}`; untie \
                 them, or choose `ddp` or `sharded`",
                chain.name(first_stage),
                chain.name(stage)
            );
        }
        stages.insert(path.clone(), stage);
    }
    Ok(stages)
}
