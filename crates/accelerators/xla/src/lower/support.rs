//! Which operations have a lowering. This runs for every operation in every step, so it generates no text.

use fulmen_lazy::ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, ModuleOperationIr as Module,
    NumericOperationIr as Numeric, OperationIr as Op,
};

pub(crate) fn has_lowering(operation: &Op) -> bool {
    match operation {
        Op::BaseFloat(op) | Op::BaseInt(op) | Op::BaseBool(op) => {
            !matches!(op, Base::ScatterNd(_) | Base::GatherNd(_))
        }
        Op::NumericFloat(_, op) | Op::NumericInt(_, op) => !matches!(
            op,
            Numeric::Sort(_)
                | Numeric::SortWithIndices(_)
                | Numeric::ArgSort(_)
                | Numeric::TopK(_)
                | Numeric::TopKWithIndices(_)
                | Numeric::ArgTopK(_)
        ),
        Op::Float(_, op) => !matches!(
            op,
            Float::Cross(_) | Float::Quantize(_) | Float::Dequantize(_) | Float::GridSample2d(_)
        ),
        Op::Module(op) => !matches!(
            op,
            Module::DeformableConv2d(_)
                | Module::DeformableConv2dBackward(_)
                | Module::Interpolate(_)
                | Module::InterpolateBackward(_)
                | Module::CtcLoss(_)
                | Module::CtcLossBackward(_)
                | Module::Unfold4d(_)
        ),
        Op::Int(_) | Op::Bool(_) | Op::Activation(_) | Op::Custom(_) => true,
        Op::Init(_) | Op::Drop(_) | Op::Distributed(_) => false,
    }
}
