//! Puts the parts of a module on different devices. Its lazy parameters are drawn where they go, because
//! the whole may not fit on any one.

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::prelude::*;

/// What is known of a parameter of any kind before it has a value.
pub(crate) struct Sketch {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) elements: usize,
}

pub(crate) type Homes<'a> = &'a dyn Fn(&str) -> Device;

/// Keeps track of the path while `work` visits or maps.
struct Walk<T> {
    path: Vec<String>,
    work: T,
}

pub(super) fn sketch(module: &impl Module) -> Vec<Sketch> {
    let mut walk = Walk { path: Vec::new(), work: Vec::new() };
    module.visit(&mut walk);
    walk.work
}

pub(super) fn spread<M: Module>(module: M, homes: Homes<'_>) -> M {
    module.map(&mut Walk { path: Vec::new(), work: homes })
}

macro_rules! walk {
    ($($visit:ident $map:ident $kind:ty;)*) => {
        impl ModuleVisitor for Walk<Vec<Sketch>> {
            walk!(@path);
            $(fn $visit<const D: usize>(&mut self, param: &Param<Tensor<D, $kind>>) {
                let elements = param.lazy_shape().num_elements();
                self.work.push(Sketch { path: self.path.join("."), id: param.id, elements });
            })*
        }

        impl ModuleMapper for Walk<Homes<'_>> {
            walk!(@path);
            $(fn $map<const D: usize>(&mut self, param: Param<Tensor<D, $kind>>) -> Param<Tensor<D, $kind>> {
                let param = param.fork(&(self.work)(&self.path.join(".")));
                // Moving draws a tied weight, so all are drawn here to keep the order.
                drop(param.val());
                param
            })*
        }
    };
    (@path) => {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.path.push(name.to_owned());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.path.pop();
        }
    };
}

walk! {
    visit_float map_float Float;
    visit_int map_int Int;
    visit_bool map_bool Bool;
}
