//! The function being written, and the values in it.

use std::cell::RefCell;

use burn::tensor::DType;

use super::{Target, list};

const REPLICAS: &str = "mhlo.num_replicas = ";

/// The `main` of a module.
#[derive(Default)]
pub(crate) struct Function {
    pub(crate) target: Target,
    types: RefCell<Vec<(Vec<usize>, DType)>>,
    body: RefCell<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Value<'f> {
    pub(crate) function: &'f Function,
    number: usize,
}

impl Function {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, ..Self::default() }
    }

    /// A value that no instruction defines: a parameter, or a result about to be written.
    pub(crate) fn declare(&self, shape: &[usize], dtype: DType) -> Value<'_> {
        let mut types = self.types.borrow_mut();
        types.push((shape.to_vec(), dtype));
        Value { function: self, number: types.len() - 1 }
    }

    /// Writes an instruction. `tail` is its regions and its attributes, as MLIR's generic form has them.
    pub(crate) fn write(&self, results: &[Value], name: &str, operands: &[Value], tail: &str) {
        let assignment = if results.is_empty() { String::new() } else { format!("{} = ", names(results)) };
        let (operands, from, to) = (names(operands), types(operands), types(results));
        *self.body.borrow_mut() +=
            &format!("    {assignment}\"{name}\"({operands}) {tail} : ({from}) -> ({to})\n");
    }

    /// Writes a StableHLO instruction with one result.
    pub(crate) fn emit(
        &self,
        name: &str,
        operands: &[Value],
        tail: &str,
        shape: &[usize],
        dtype: DType,
    ) -> Value<'_> {
        let result = self.declare(shape, dtype);
        self.write(&[result], &format!("stablehlo.{name}"), operands, tail);
        result
    }

    /// A region that combines two scalars.
    pub(crate) fn region<'f>(
        &'f self,
        dtype: DType,
        combine: impl FnOnce(Value<'f>, Value<'f>) -> Value<'f>,
    ) -> String {
        let outer = self.body.take();
        let [left, right] = [(); 2].map(|()| self.declare(&[], dtype));
        self.write(&[], "stablehlo.return", &[combine(left, right)], "");
        format!(
            "({{ ^bb0({}, {}):\n{}    }})",
            left.declaration(),
            right.declaration(),
            self.body.replace(outer)
        )
    }

    /// A parameter that comes with the index of a result is donated to that result.
    pub(crate) fn module(
        &self,
        parameters: &[(Value, Option<usize>)],
        results: &[Value],
        replicas: usize,
    ) -> String {
        let parameters = list(parameters.iter().map(|(parameter, donated_to)| match donated_to {
            Some(donated_to) => {
                format!("{} {{tf.aliasing_output = {donated_to} : i32}}", parameter.declaration())
            }
            None => parameter.declaration(),
        }));
        self.write(&[], "func.return", results, "");
        format!(
            "module @fulmen attributes {{{REPLICAS}{replicas} : i32}} {{\n  \
             func.func @main({parameters}) -> ({}) {{\n{}  }}\n}}\n",
            types(results),
            self.body.borrow()
        )
    }
}

/// How many replicas a [module](Function::module) was written for.
pub(crate) fn replicas_of(module: &str) -> u64 {
    let digits = module.split_once(REPLICAS).and_then(|(_, rest)| rest.split(' ').next());
    digits.and_then(|digits| digits.parse().ok()).unwrap_or(1)
}

impl Value<'_> {
    pub(crate) fn shape(self) -> Vec<usize> {
        self.function.types.borrow()[self.number].0.clone()
    }

    pub(crate) fn dtype(self) -> DType {
        self.function.types.borrow()[self.number].1
    }

    pub(crate) fn rank(self) -> usize {
        self.shape().len()
    }

    /// Its shape, with another size along `axis`.
    pub(crate) fn shape_with(self, axis: usize, size: usize) -> Vec<usize> {
        let mut shape = self.shape();
        shape[axis] = size;
        shape
    }

    pub(super) fn type_name(self) -> String {
        let element = match self.dtype() {
            DType::Bool(_) => "i1".to_owned(),
            unsigned if unsigned.is_uint() => format!("ui{}", 8 * unsigned.size()),
            other => other.name().to_owned(),
        };
        format!("tensor<{}{element}>", String::from_iter(self.shape().iter().map(|size| format!("{size}x"))))
    }

    fn declaration(self) -> String {
        format!("%v{}: {}", self.number, self.type_name())
    }
}

fn names(values: &[Value]) -> String {
    list(values.iter().map(|value| format!("%v{}", value.number)))
}

fn types(values: &[Value]) -> String {
    list(values.iter().map(|value| value.type_name()))
}
