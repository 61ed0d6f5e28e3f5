//! Optimizers, parameter groups, phases and schedules.
//!
//! ```
//! use fulmen_core::optim::{Group, Optimization};
//!
//! let one = Optimization::adamw(3e-4)
//!     .weight_decay(0.1)
//!     .group(Group::matching("*.bias").weight_decay(0.0))
//!     .group(Group::matching("backbone").lr(3e-5))
//!     .warmup(100)
//!     .cosine(10_000);
//!
//! let gan = Optimization::phases([
//!     ("critic", Optimization::adam(2e-4).only("critic")),
//!     ("generator", Optimization::adam(2e-4).only("generator")),
//! ]);
//! ```
//!
//! A pattern names a parameter or a module above it by its path, and `*` stands for any characters.

mod fused;
mod phase;
mod plateau;
mod rule;
mod schedule;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::Optimizer;
pub(crate) use phase::{Phase, SavedPhase};
pub use plateau::Plateau;
use rule::Rule;
use schedule::{Cosine, FromBurn, LinearDecay, OneCycle, StepDecay};
pub use schedule::{Moment, Schedule};

pub use crate::update_kernels::AdamSettings;
use crate::{Bound, Span};

/// How a model is updated. Mistakes in it are reported when `fit` starts.
#[must_use]
#[doc(alias = "Optimizer")]
pub struct Optimization {
    phases: Vec<PhaseSpec>,
    mistake: Option<String>,
}

struct PhaseSpec {
    name: String,
    rule: Rule,
    lr: f64,
    only: Vec<String>,
    groups: Vec<Group>,
    warmup: u64,
    schedules: Vec<Box<dyn Schedule>>,
    /// What the schedules are spread over.
    budgets: Vec<Span>,
}

impl Optimization {
    /// Stochastic gradient descent, with no momentum or weight decay unless you add them.
    pub fn sgd(lr: f64) -> Self {
        Self::with_rule(Rule::sgd(), lr)
    }

    /// Adam with PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8.
    pub fn adam(lr: f64) -> Self {
        Self::with_rule(Rule::adam(), lr)
    }

    /// AdamW with PyTorch's defaults: Adam's, and a weight decay of 0.01.
    pub fn adamw(lr: f64) -> Self {
        Self::with_rule(Rule::adamw(), lr)
    }

    /// Any burn optimizer, such as `RmsPropConfig::new().build()`, with burn's defaults.
    pub fn new(optimizer: impl Optimizer, lr: f64) -> Self {
        Self::with_rule(Rule::custom(optimizer), lr)
    }

    /// Several optimizers. Each global batch runs once for each phase, in order, as a whole pass of
    /// forward, backward and update in which only that phase's parameters get gradients.
    pub fn phases<'a>(phases: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let mut all = Self { phases: Vec::new(), mistake: None };
        for (name, one) in phases {
            let is_repeated = all.phases.iter().any(|phase| phase.name == name);
            all.mistake = all.mistake.or(one.mistake);
            if is_repeated || name.is_empty() || one.phases.len() != 1 {
                all.mistake
                    .get_or_insert(format!("the phase `{name}` needs a name of its own and one optimizer"));
            }
            all.phases
                .extend(one.phases.into_iter().map(|phase| PhaseSpec { name: name.to_owned(), ..phase }));
        }
        if all.phases.is_empty() {
            all.mistake.get_or_insert("there are no phases; give at least one".to_owned());
        }
        all
    }

    fn with_rule(rule: Rule, lr: f64) -> Self {
        let phase = PhaseSpec {
            name: String::new(),
            rule,
            lr,
            only: vec![],
            groups: vec![],
            warmup: 0,
            schedules: vec![],
            budgets: vec![],
        };
        Self { phases: vec![phase], mistake: None }
    }

    fn edit(mut self, edit: impl FnOnce(&mut PhaseSpec) -> Result<(), String>) -> Self {
        let edited =
            match self.phases.as_mut_slice() {
                [phase] => edit(phase),
                _ => Err("a setting was applied to all phases at once; apply it to each one's optimizer"
                    .to_owned()),
            };
        self.mistake = self.mistake.or(edited.err());
        self
    }

    fn add(self, edit: impl FnOnce(&mut PhaseSpec)) -> Self {
        self.edit(|phase| {
            edit(phase);
            Ok(())
        })
    }

    /// Sets SGD's momentum, without dampening.
    pub fn momentum(self, momentum: f64) -> Self {
        self.edit(|phase| phase.rule.set_momentum(momentum, false))
    }

    /// Sets SGD's momentum, in Nesterov's form.
    pub fn nesterov(self, momentum: f64) -> Self {
        self.edit(|phase| phase.rule.set_momentum(momentum, true))
    }

    /// Sets the weight decay: decoupled for AdamW, and added to the gradient for SGD and Adam.
    pub fn weight_decay(self, decay: f64) -> Self {
        self.edit(|phase| phase.rule.set_weight_decay(decay))
    }

    /// Sets the betas of Adam or AdamW.
    pub fn betas(self, first: f64, second: f64) -> Self {
        self.edit(|phase| phase.rule.set_betas(first, second))
    }

    /// Sets the epsilon of Adam or AdamW.
    pub fn epsilon(self, epsilon: f64) -> Self {
        self.edit(|phase| phase.rule.set_epsilon(epsilon))
    }

    /// Updates only the parameters that match this or another `only` pattern.
    pub fn only(self, pattern: &str) -> Self {
        self.add(|phase| phase.only.push(pattern.to_owned()))
    }

    /// Gives some parameters settings of their own. A parameter belongs to the first group that
    /// matches it, and a group that gets none is an error.
    pub fn group(self, group: Group) -> Self {
        self.add(|phase| phase.groups.push(group))
    }

    /// Raises the rate linearly over the first `updates`. Cosine, linear and step schedules start after it.
    pub fn warmup(self, updates: u64) -> Self {
        self.add(|phase| phase.warmup = updates)
    }

    /// Lowers the rate along a half cosine, to 0 after `total_updates`, warm-up included.
    pub fn cosine(self, total_updates: impl Into<Bound>) -> Self {
        self.spanning("cosine", total_updates.into(), |total| Box::new(Cosine::Updates(total)))
    }

    /// Lowers the rate along a half cosine, to 0 at the end of a budget such as a number of tokens.
    pub fn cosine_over(self, budget: Span) -> Self {
        self.add(|phase| phase.budgets.push(budget.clone())).schedule(Cosine::Budget(budget))
    }

    /// Lowers the rate along a straight line, to 0 after `total_updates`, warm-up included.
    pub fn linear_decay(self, total_updates: impl Into<Bound>) -> Self {
        self.spanning("linear", total_updates.into(), |total| Box::new(LinearDecay { total }))
    }

    /// Multiplies the rate by `gamma` after every `step_size` updates.
    pub fn step_decay(self, step_size: u64, gamma: f64) -> Self {
        self.edit(|_| StepDecay::check(step_size, gamma)).schedule(StepDecay { step_size, gamma })
    }

    /// PyTorch's one-cycle rates: up from a 25th of the given rate over 30% of `total_updates`, then
    /// down to a 10,000th of the start. Momentum is left alone.
    pub fn one_cycle(self, total_updates: impl Into<Bound>) -> Self {
        self.spanning("one_cycle", total_updates.into(), |total| Box::new(OneCycle { total }))
    }

    fn spanning(self, name: &str, total: Bound, schedule: impl FnOnce(u64) -> Box<dyn Schedule>) -> Self {
        self.edit(|phase| {
            let total = total
                .finite()
                .ok_or(format!("a {name} schedule needs an end; set max_steps or max_epochs"))?;
            phase.schedules.push(schedule(total));
            Ok(())
        })
    }

    /// Lowers the rate when a score stops improving.
    pub fn plateau(self, plateau: Plateau) -> Self {
        self.edit(|_| plateau.check()).schedule(plateau)
    }

    /// Takes the rate from one of burn's schedulers, stepped once an update. Groups keep their ratio
    /// to the main rate.
    pub fn burn_schedule(self, scheduler: impl Into<ModuleLrScheduler>) -> Self {
        self.edit(|phase| {
            phase.schedules.push(Box::new(FromBurn::new(scheduler.into(), phase.lr)?));
            Ok(())
        })
    }

    /// Adds a schedule of your own. The factors of all schedules multiply.
    pub fn schedule(self, schedule: impl Schedule) -> Self {
        self.add(|phase| phase.schedules.push(Box::new(schedule)))
    }
}

/// Parameters with a learning rate, a weight decay or an optimizer of their own.
#[must_use]
#[doc(alias = "param_group")]
pub struct Group {
    patterns: Vec<String>,
    lr: Option<f64>,
    weight_decay: Option<f64>,
    rule: Option<Rule>,
}

impl Group {
    /// The parameters that match `pattern`, which also names the group.
    pub fn matching(pattern: &str) -> Self {
        Self { patterns: vec![pattern.to_owned()], lr: None, weight_decay: None, rule: None }
    }

    /// Adds the parameters that match another pattern.
    pub fn or(mut self, pattern: &str) -> Self {
        self.patterns.push(pattern.to_owned());
        self
    }

    /// Sets the group's learning rate, which the schedules scale like any other.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Sets the group's weight decay.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }

    /// Updates the group with another burn optimizer.
    pub fn optimizer(self, optimizer: impl Optimizer) -> Self {
        Self { rule: Some(Rule::custom(optimizer)), ..self }
    }
}
