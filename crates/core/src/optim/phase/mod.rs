//! One optimizer with its groups and schedules. It owns the state of burn's optimizers, keyed by path.

mod saved;
mod update;

use std::sync::Arc;

use burn::optim::{DynOptimizer, DynState};
use burn::tensor::Device;
pub(crate) use saved::SavedPhase;

use super::rule::{Rule, not_negative};
use super::{Moment, Optimization, PhaseSpec, Schedule};
use crate::error::{Error, Result, guard_hook, refuse};
use crate::metrics::Metrics;
use crate::model::Layout;
use crate::pattern::matches;
use crate::precision::LossScale;
use crate::suggest::suggest;
use crate::update_kernels::{FusedRule, UpdateKernels};
use crate::{Plan, Processor, Progress, Span};

pub(crate) struct Phase {
    pub(crate) name: String,
    /// The main group is last, and takes what the others leave.
    groups: Vec<BuiltGroup>,
    /// Each parameter's group, if this phase updates it.
    membership: Vec<Option<usize>>,
    states: Vec<Option<DynState>>,
    kernels: Option<Arc<dyn UpdateKernels>>,
    /// Which parameters the previous update left in buffers that they share.
    was_joined: Vec<bool>,
    warmup: u64,
    schedules: Vec<Box<dyn Schedule>>,
    pub(crate) budgets: Vec<Span>,
    epoch_length: Option<u64>,
    updates: u64,
    /// A hook's factor, in place of the schedules'.
    forced_factor: Option<f64>,
    pub(crate) loss_scale: Option<LossScale>,
}

struct BuiltGroup {
    name: String,
    rule: &'static str,
    is_elementwise: bool,
    settings: String,
    optimizer: Arc<dyn DynOptimizer>,
    /// The optimizer's rule, if the phase's kernels have it.
    fused: Option<FusedRule>,
    lr: f64,
}

impl BuiltGroup {
    fn new(name: String, rule: &Rule, lr: f64, processor: Option<&dyn Processor>) -> Result<Self> {
        let lr = not_negative("lr", lr).map_err(Error::Config)?;
        let (fused, optimizer) = match rule.fused().zip(processor.and_then(Processor::update_kernels)) {
            Some((fused, kernels)) => (Some(fused), fused.on(kernels)),
            None => (None, rule.build(processor)),
        };
        Ok(Self {
            name,
            rule: rule.name(),
            is_elementwise: rule.is_elementwise(),
            settings: rule.settings(),
            optimizer,
            fused,
            lr,
        })
    }
}

impl Phase {
    pub(crate) fn all(
        optimization: Optimization,
        layout: &Layout,
        plan: &Plan,
        processor: &dyn Processor,
    ) -> Result<Vec<Self>> {
        if let Some(mistake) = optimization.mistake {
            refuse!("configure_optimizers: {mistake}");
        }
        let processor = layout.suits_kernels().then_some(processor);
        optimization.phases.into_iter().map(|spec| Self::new(spec, layout, plan, processor)).collect()
    }

    fn new(spec: PhaseSpec, layout: &Layout, plan: &Plan, processor: Option<&dyn Processor>) -> Result<Self> {
        spec.budgets.iter().try_for_each(|budget| check_budget(budget, plan))?;
        let select = |patterns: &[String]| -> Result<Vec<bool>> {
            let hits = |pattern: &String, index: usize| {
                let parameter = &layout.parameters[index];
                !parameter.is_buffer() && parameter.paths.iter().any(|path| matches(pattern, path))
            };
            let all = 0..layout.parameters.len();
            if let Some(unused) =
                patterns.iter().find(|pattern| !all.clone().any(|index| hits(pattern, index)))
            {
                refuse!(
                    "the pattern `{unused}` matches no parameter; {}",
                    suggest(unused, layout.prefixes())
                );
            }
            Ok(all.map(|index| patterns.iter().any(|pattern| hits(pattern, index))).collect())
        };
        if layout.parameters.is_empty() {
            refuse!("the model has no parameters; hold its tensors in `Param` fields");
        }
        let main = spec.groups.len();
        let owned = if spec.only.is_empty() { select(&["*".to_owned()])? } else { select(&spec.only)? };
        let mut membership: Vec<_> = owned.into_iter().map(|owned| owned.then_some(main)).collect();
        let mut groups = Vec::new();
        for (index, group) in spec.groups.into_iter().enumerate() {
            for (member, is_selected) in membership.iter_mut().zip(select(&group.patterns)?) {
                if is_selected && *member == Some(main) {
                    *member = Some(index);
                }
            }
            let name = group.patterns[0].clone();
            if !membership.contains(&Some(index)) {
                refuse!(
                    "the group `{name}` gets no parameter: `only` or an earlier group takes them; put it first"
                );
            }
            let mut rule = group.rule.unwrap_or_else(|| spec.rule.clone());
            group.weight_decay.map_or(Ok(()), |decay| rule.set_weight_decay(decay)).map_err(Error::Config)?;
            groups.push(BuiltGroup::new(name, &rule, group.lr.unwrap_or(spec.lr), processor)?);
        }
        groups.push(BuiltGroup::new(String::new(), &spec.rule, spec.lr, processor)?);
        let PhaseSpec { name, warmup, schedules, budgets, .. } = spec;
        let states = vec![None; membership.len()];
        Ok(Self {
            name,
            groups,
            membership,
            states,
            kernels: processor.and_then(Processor::update_kernels),
            was_joined: Vec::new(),
            warmup,
            schedules,
            budgets,
            epoch_length: plan.epoch_length(),
            updates: 0,
            forced_factor: None,
            loss_scale: None,
        })
    }

    pub(crate) fn owns(&self, parameter: usize) -> bool {
        self.membership[parameter].is_some()
    }

    /// An optimizer in use that may need whole tensors, and a parameter of its.
    pub(crate) fn needs_whole_tensors(&self) -> Option<(&str, usize)> {
        let groups = self
            .membership
            .iter()
            .enumerate()
            .filter_map(|(index, group)| Some((&self.groups[(*group)?], index)));
        groups.filter(|(group, _)| !group.is_elementwise).map(|(group, index)| (group.rule, index)).next()
    }

    pub(crate) fn move_states<'a>(&mut self, layout: &Layout, device_of: impl Fn(&str) -> &'a Device) {
        for ((parameter, state), group) in
            layout.parameters.iter().zip(&mut self.states).zip(&self.membership)
        {
            let moved = |(state, group): (_, usize)| {
                self.groups[group].optimizer.to_device_dyn(state, device_of(parameter.path()))
            };
            *state = state.take().zip(*group).map(moved);
        }
    }

    /// What all ranks must agree on.
    pub(crate) fn describe(&self) -> String {
        let group = |(index, group): (usize, &BuiltGroup)| {
            let members = self.membership.iter().filter(|member| **member == Some(index)).count();
            format!("{} at {} {} on {members} tensors", group.rule, group.lr, group.settings)
        };
        let groups: Vec<_> = self.groups.iter().enumerate().map(group).collect();
        format!(
            "{}, {} warm-up updates and {} schedules",
            groups.join(", "),
            self.warmup,
            self.schedules.len()
        )
    }

    fn factor(&mut self, progress: &Progress) -> f64 {
        self.forced_factor.unwrap_or_else(|| {
            let moment = Moment {
                updates: self.updates,
                warmup: self.warmup,
                progress,
                epoch_length: self.epoch_length,
            };
            let ramp =
                if self.updates < self.warmup { (self.updates + 1) as f64 / self.warmup as f64 } else { 1.0 };
            self.schedules.iter_mut().fold(ramp, |product, schedule| product * schedule.factor(&moment))
        })
    }

    /// Whether the schedules have decayed to a rate of 0. A schedule that begins at 0 does not count.
    pub(crate) fn has_decayed_to_zero(&mut self, progress: &Progress) -> bool {
        self.updates > 0 && self.forced_factor.is_none() && self.factor(progress) == 0.0
    }

    pub(crate) fn main_rate(&self) -> f64 {
        self.groups.last().expect("there is a main group").lr
    }

    /// The rate of each group for the coming update, main group first, as `lr[/phase][/group]`.
    pub(crate) fn learning_rates(&mut self, progress: &Progress) -> Vec<(String, f64)> {
        let factor = self.factor(progress);
        let (main, others) = self.groups.split_last().expect("there is a main group");
        let named = |group: &BuiltGroup| {
            let parts: Vec<_> =
                ["lr", &self.name, &group.name].into_iter().filter(|part| !part.is_empty()).collect();
            (parts.join("/"), group.lr * factor)
        };
        [main].into_iter().chain(others).map(named).collect()
    }

    pub(crate) fn force_learning_rate(&mut self, rate: Option<f64>) -> Result<()> {
        let main = self.main_rate();
        let factor = rate.map(|rate| not_negative("the learning rate", rate).map(|rate| rate / main));
        self.forced_factor = factor.transpose().map_err(Error::Config)?;
        if self.forced_factor.is_some_and(|factor| !factor.is_finite()) {
            refuse!("the learning rate cannot be set when the optimizer's own is 0; give it one above 0");
        }
        Ok(())
    }

    pub(crate) fn observe(&mut self, metrics: &Metrics) -> Result<()> {
        // Scores earned at a forced rate say nothing about the schedules' rate.
        if self.forced_factor.is_some() {
            return Ok(());
        }
        let observe = || self.schedules.iter_mut().try_for_each(|schedule| schedule.observe(metrics));
        guard_hook(|| "a learning-rate schedule".to_owned(), observe)
    }
}

fn check_budget(budget: &Span, plan: &Plan) -> Result<()> {
    if budget.is_zero() {
        refuse!("cosine_over(`{budget}`) would train at a rate of 0; give a budget above 0");
    }
    if *budget == Span::Epochs(1) && plan.epoch_length().is_none() {
        refuse!(
            "cosine_over(`{budget}`) would never decay, because the stream's length is unknown; \
             set limit_train_batches, or give a budget in steps, items or a counter"
        );
    }
    Ok(())
}
