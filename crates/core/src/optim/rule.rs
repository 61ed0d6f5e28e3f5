//! Update rules: burn's optimizers, with PyTorch's defaults for the common three.

use std::any::type_name;
use std::sync::Arc;

use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, AdamWConfig, DynOptimizer, Optimizer, SgdConfig};

use crate::Processor;
use crate::error::short_type_name;
use crate::update_kernels::{AdamSettings, FusedRule, SgdSettings};

const ELEMENTWISE: &[&str] = &["AdaGrad", "Adam", "AdamW", "Adan", "Lion", "RmsProp", "Sgd"];

#[derive(Clone)]
pub(super) enum Rule {
    Sgd(SgdSettings),
    Adam(AdamSettings),
    Custom { name: &'static str, is_elementwise: bool, optimizer: Arc<dyn DynOptimizer> },
}

impl Rule {
    pub(super) fn sgd() -> Self {
        Self::Sgd(SgdSettings::default())
    }

    pub(super) fn adam() -> Self {
        Self::Adam(AdamSettings::default())
    }

    pub(super) fn adamw() -> Self {
        Self::Adam(AdamSettings { weight_decay: 0.01, is_decoupled: true, ..AdamSettings::default() })
    }

    pub(super) fn custom<O: Optimizer>(optimizer: O) -> Self {
        let name = short_type_name::<O>();
        let is_elementwise = type_name::<O>().starts_with("burn_optim::") && ELEMENTWISE.contains(&name);
        Self::Custom { name, is_elementwise, optimizer: Arc::new(optimizer) }
    }

    /// The name of burn's type, which checkpoints record.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Sgd(_) => "Sgd",
            Self::Adam(AdamSettings { is_decoupled: false, .. }) => "Adam",
            Self::Adam(AdamSettings { is_decoupled: true, .. }) => "AdamW",
            Self::Custom { name, .. } => name,
        }
    }

    /// Whether each element's update depends on no other, so that a flat shard can be updated alone. Nothing in
    /// an optimizer shows that, so only burn's own are known.
    pub(super) fn is_elementwise(&self) -> bool {
        !matches!(self, Self::Custom { is_elementwise: false, .. })
    }

    pub(super) fn settings(&self) -> String {
        match self {
            Self::Sgd(SgdSettings { momentum, nesterov, decay }) => {
                format!("(momentum {momentum}, Nesterov {nesterov}, decay {decay})")
            }
            Self::Adam(AdamSettings { betas, epsilon, weight_decay, .. }) => {
                format!("(betas {betas:?}, epsilon {epsilon}, decay {weight_decay})")
            }
            Self::Custom { .. } => "(its own settings)".to_owned(),
        }
    }

    pub(super) fn set_momentum(&mut self, value: f64, is_nesterov: bool) -> Result<(), String> {
        let Self::Sgd(SgdSettings { momentum, nesterov, .. }) = self else {
            return Err(self.lacks("momentum"));
        };
        (*momentum, *nesterov) = (below_one("momentum", value)?, is_nesterov);
        Ok(())
    }

    pub(super) fn set_weight_decay(&mut self, value: f64) -> Result<(), String> {
        let (Self::Sgd(SgdSettings { decay, .. }) | Self::Adam(AdamSettings { weight_decay: decay, .. })) =
            self
        else {
            return Err(self.lacks("weight_decay"));
        };
        *decay = not_negative("weight_decay", value)?;
        Ok(())
    }

    pub(super) fn set_betas(&mut self, first: f64, second: f64) -> Result<(), String> {
        let Self::Adam(AdamSettings { betas, .. }) = self else { return Err(self.lacks("betas")) };
        *betas = (below_one("beta", first)?, below_one("beta", second)?);
        Ok(())
    }

    pub(super) fn set_epsilon(&mut self, value: f64) -> Result<(), String> {
        let Self::Adam(AdamSettings { epsilon, .. }) = self else { return Err(self.lacks("epsilon")) };
        *epsilon = not_negative("epsilon", value)?;
        Ok(())
    }

    fn lacks(&self, setting: &str) -> String {
        match self {
            Self::Custom { name, .. } => {
                format!("`{setting}` does not reach {name}; set it in burn's configuration")
            }
            _ => format!("{} has no `{setting}`; leave it out", self.name()),
        }
    }

    pub(super) fn fused(&self) -> Option<FusedRule> {
        match *self {
            Self::Sgd(settings) => Some(FusedRule::Sgd(settings)),
            Self::Adam(settings) => Some(FusedRule::Adam(settings)),
            Self::Custom { .. } => None,
        }
    }

    /// The `processor`'s own Adam, if it has one, and otherwise burn's optimizer.
    pub(super) fn build(&self, processor: Option<&dyn Processor>) -> Arc<dyn DynOptimizer> {
        if let Self::Adam(settings) = self
            && let Some(fused) = processor.and_then(|processor| processor.fused_adam(settings))
        {
            return fused;
        }
        let penalty = |decay: f64| (decay > 0.0).then(|| WeightDecayConfig::new(decay as f32));
        match *self {
            Self::Sgd(SgdSettings { momentum, nesterov, decay }) => {
                let momentum =
                    (momentum > 0.0).then_some(MomentumConfig { momentum, dampening: 0.0, nesterov });
                Arc::new(SgdConfig::new().with_momentum(momentum).with_weight_decay(penalty(decay)).build())
            }
            Self::Adam(AdamSettings { betas, epsilon, weight_decay: decay, is_decoupled: false }) => {
                let config = AdamConfig::new().with_beta_1(betas.0 as f32).with_beta_2(betas.1 as f32);
                Arc::new(config.with_epsilon(epsilon as f32).with_weight_decay(penalty(decay)).build())
            }
            Self::Adam(AdamSettings { betas, epsilon, weight_decay: decay, is_decoupled: true }) => {
                let config = AdamWConfig::new().with_beta_1(betas.0 as f32).with_beta_2(betas.1 as f32);
                Arc::new(config.with_epsilon(epsilon as f32).with_weight_decay(decay as f32).build())
            }
            Self::Custom { ref optimizer, .. } => optimizer.clone(),
        }
    }
}

pub(super) fn not_negative(name: &str, value: f64) -> Result<f64, String> {
    let is_valid = value.is_finite() && value >= 0.0;
    is_valid.then_some(value).ok_or_else(|| format!("{name} = {value} is out of range; give 0 or more"))
}

pub(super) fn below_one(name: &str, value: f64) -> Result<f64, String> {
    let is_valid = (0.0..1.0).contains(&value);
    is_valid
        .then_some(value)
        .ok_or_else(|| format!("{name} = {value} is out of range; give 0 or more, below 1"))
}
