//! The statistics that an export checks for each weight before it writes any.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

pub(crate) struct WeightStats {
    pub(crate) path: String,
    pub(crate) is_trained: bool,
    /// The largest magnitude, or NaN if a value is not finite.
    pub(crate) largest: f64,
}

/// Quantized weights are left out: they are frozen and finite.
pub(crate) fn weight_stats(model: &impl Module) -> Vec<WeightStats> {
    let mut visitor = StatsVisitor::default();
    model.valid().train().visit(&mut visitor);
    visitor.weights
}

#[derive(Default)]
struct StatsVisitor {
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
            let values = param.val().without_autodiff();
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
