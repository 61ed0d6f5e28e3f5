//! Fingerprints the constants that a model is built with, such as a temperature or a table of class weights.

use burn::module::{Module, ModuleVisitor, Param};
use burn::store::bridge;
use burn::tensor::Tensor;

use crate::weights::{Fingerprints, fingerprint};

/// A larger tensor is taken for a pretrained weight, which is not worth reading twice.
const MOST_ELEMENTS: usize = 1 << 16;

/// Fingerprints the frozen tensors that already have a value. A lazy tensor is random or pretrained, and no constant.
pub(super) fn find(module: &impl Module) -> Fingerprints {
    let mut search = Search::default();
    module.visit(&mut search);
    search.found
}

#[derive(Default)]
struct Search {
    path: Vec<String>,
    found: Fingerprints,
}

impl ModuleVisitor for Search {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_initialized() && !param.is_require_grad() && param.shape().num_elements() <= MOST_ELEMENTS
        {
            let tensor = bridge::from_tensor(&param.val().without_autodiff(), String::new(), None);
            self.found.extend(fingerprint(&tensor).map(|print| (self.path.join("."), print)));
        }
    }
}
