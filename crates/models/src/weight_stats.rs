//! The statistics that an export checks for each weight before it writes any.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use fulmen_core::internal::gathered_values;

pub(crate) struct WeightStats {
    pub(crate) path: String,
    pub(crate) is_trained: bool,
    /// The largest magnitude, or NaN if a value is not finite.
    pub(crate) largest: f64,
}

/// Quantized weights are left out: they are frozen and finite.
pub(crate) fn weight_stats(model: &impl Module) -> Vec<WeightStats> {
    let mut visitor =
        StatsVisitor { path: Vec::new(), weights: Vec::new(), gathered: Box::new(gathered_values(model)) };
    model.valid().train().visit(&mut visitor);
    visitor.weights
}

struct StatsVisitor {
    gathered: Box<dyn Fn(ParamId) -> Option<Tensor<1>>>,
    path: Vec<String>,
    weights: Vec<WeightStats>,
}

impl ModuleVisitor for StatsVisitor {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.dtype().is_float() {
            let values =
                (self.gathered)(param.id).unwrap_or_else(|| param.val().without_autodiff().flatten(0, D - 1));
            let is_finite = values.clone().is_finite().all().into_scalar();
            let largest = if is_finite { values.abs().max().into_scalar() } else { f64::NAN };
            self.weights.push(WeightStats {
                path: self.path.join("."),
                is_trained: param.is_require_grad(),
                largest,
            });
        }
    }
}
