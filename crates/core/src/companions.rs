//! Frozen modules that steps use beside the model, such as a teacher.

use std::any::Any;
use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::FloatDType;

use crate::model::evaluation_copy_in;

/// The frozen modules on one device. Steps reach them with [`Step::companion`](crate::Step::companion).
#[doc(alias("teacher", "frozen_modules"))]
pub struct Companions {
    pub(crate) modules: BTreeMap<String, Box<dyn Any + Send + Sync>>,
    dtype: FloatDType,
}

impl Companions {
    pub(crate) fn new(dtype: FloatDType) -> Self {
        Self { modules: BTreeMap::new(), dtype }
    }

    /// Adds `module`, in evaluation mode and in the type that the model computes in.
    pub fn insert<M: Module + Sync + 'static>(&mut self, name: &str, module: M) {
        let module: Box<dyn Any> = evaluation_copy_in(&module, self.dtype);
        self.modules.insert(name.to_owned(), module.downcast::<M>().expect("a copy has the same type"));
    }
}
