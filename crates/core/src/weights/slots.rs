//! Lists a module's tensors without drawing the lazy ones.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::{Bool, DType, Int, Tensor};

/// One use of a tensor in a module. A tied weight has several, with one id.
pub(super) struct Slot {
    /// The path to it: each field, and the type that has the field.
    pub(super) steps: Vec<Field>,
    pub(super) id: ParamId,
    pub(super) kind: Kind,
    /// Its shape in a file of burn's.
    pub(super) saved_shape: Vec<usize>,
    /// Whether it is a linear weight that is saved transposed, as with `LinearLayout::Col`.
    pub(super) is_column_major: bool,
    pub(super) is_quantized: bool,
}

#[derive(Clone)]
pub(super) struct Field {
    /// As burn spells it, such as `Struct:Linear` or `Vec`.
    pub(super) container: String,
    pub(super) name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Float,
    Int,
    Bool,
}

impl Kind {
    pub(super) fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Float => dtype.is_float() || matches!(dtype, DType::QFloat(_)),
            Self::Int => dtype.is_int() || dtype.is_uint(),
            // burn-store writes some devices' booleans as these.
            Self::Bool => dtype.is_bool() || matches!(dtype, DType::U8 | DType::U32),
        }
    }
}

impl Slot {
    /// burn-store's name for it.
    pub(super) fn path(&self) -> String {
        self.steps.iter().map(|field| field.name.as_str()).collect::<Vec<_>>().join(".")
    }

    /// Each field with its struct's name. PyTorch has nothing like an enum's variant, so those are left out.
    pub(super) fn fields(&self) -> Vec<(&str, &str)> {
        let fields = self.steps.iter().filter(|field| !field.container.starts_with("Enum:"));
        fields.map(|field| (field.container.trim_start_matches("Struct:"), field.name.as_str())).collect()
    }

    pub(super) fn is_linear_weight(&self) -> bool {
        self.fields().last() == Some(&("Linear", "weight")) && self.saved_shape.len() == 2
    }

    pub(super) fn is_running_statistic(&self) -> bool {
        matches!(self.fields().last(), Some((_, "running_mean" | "running_var")))
    }

    /// The name of the reparameterization that it is a part of, such as `lora`.
    pub(super) fn reparameterization(&self) -> Option<&str> {
        let field = self.steps.iter().find(|field| field.container == "Reparameterization");
        field.map(|field| field.name.as_str())
    }
}

/// In visiting order, which is also the order of a mapper's calls.
pub(super) fn of(module: &impl Module) -> Vec<Slot> {
    let mut survey = LayoutBuilder::default();
    module.visit(&mut survey);
    survey.slots
}

/// Whether the module holds clones of a batch-norm layer. They have one set of statistics until the module is copied.
pub(crate) fn has_cloned_statistics(module: &impl Module) -> bool {
    let mut seen = HashSet::new();
    of(module).iter().any(|slot| slot.is_running_statistic() && !seen.insert(slot.id))
}

/// Whether a parameter is transformed when it is saved or loaded. burn shows that only in its `Debug` text.
pub(crate) fn has_mappers<T: Parameter>(param: &Param<T>) -> bool {
    !format!("{param:?}").ends_with("{ load: false, save: false }")
}

#[derive(Default)]
struct LayoutBuilder {
    steps: Vec<Field>,
    slots: Vec<Slot>,
}

impl LayoutBuilder {
    fn add<T: Parameter>(&mut self, param: &Param<T>, kind: Kind) -> &mut Slot {
        // A lazy parameter's shape is the saved one already.
        let is_mapped = param.is_initialized() && has_mappers(param);
        let shape = if is_mapped { param.transform_for_save().lazy_shape() } else { param.lazy_shape() };
        let (steps, saved_shape) = (self.steps.clone(), shape.to_vec());
        self.slots.push_mut(Slot {
            steps,
            id: param.id,
            kind,
            saved_shape,
            is_column_major: false,
            is_quantized: false,
        })
    }
}

impl ModuleVisitor for LayoutBuilder {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.steps.push(Field { container: container.to_owned(), name: name.to_owned() });
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.steps.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let slot = self.add(param, Kind::Float);
        slot.is_quantized = param.is_initialized() && matches!(param.dtype(), DType::QFloat(_));
        if slot.is_linear_weight() && has_mappers(param) {
            // The layer does not keep its layout, and a square weight's shape does not show it.
            let row =
                Tensor::<D>::zeros(std::array::from_fn::<_, D, _>(|axis| axis + 1), &param.lazy_device());
            slot.is_column_major = param.clone().transform_for_load(row, param.id).dims()[0] == 2;
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param, Kind::Int);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param, Kind::Bool);
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    #[test]
    fn an_id_that_spells_true_is_no_mapper() {
        let id = ParamId::from(0x00e0_fcee_u64);
        let param = Param::initialized(id, Tensor::<1>::zeros([1], &Device::flex()));
        assert!(id.to_string().starts_with("true") && !has_mappers(&param));
        assert!(has_mappers(&param.save_mapper(|tensor| tensor)));
    }
}
