//! Arithmetic, comparisons and reductions.

use fulmen_lazy::ir::{
    BinaryOpIr, BoolOperationIr, DimOpIr, FloatOperationIr, IntOperationIr, NumericOperationIr, PadModeIr,
    PadOpIr, ReduceDimWithIndicesOpIr, ScalarOpIr, TensorIr, UnaryOpIr,
};

use super::products::matmul;
use super::{Lowered, Scope, indexing};
use crate::hlo::{Fold, Padding, Value, Window};

impl<'f> Scope<'f> {
    pub(super) fn numeric(&self, op: &NumericOperationIr) -> Lowered<'f> {
        use NumericOperationIr as Op;
        let wide = |tensor| self.wide(tensor);
        let compare = |direction, op: &BinaryOpIr| self.get(&op.lhs).compare(direction, self.get(&op.rhs));
        let compare_scalar =
            |direction, op: &ScalarOpIr| self.get(&op.lhs).compare(direction, self.scalar(op.rhs));
        let with_indices = |fold, op: &ReduceDimWithIndicesOpIr| {
            let x = self.wide(&op.tensor);
            Some(vec![x.fold(fold, [op.dim]), index_of(fold, x, op.dim)])
        };
        Some(vec![match op {
            Op::Add(op) => self.binary("add", op),
            Op::Sub(op) => self.binary("subtract", op),
            Op::Mul(op) => self.binary("multiply", op),
            Op::Div(op) => self.binary("divide", op),
            Op::Powi(op) => self.binary("power", op),
            Op::Rem(op) => modulo(wide(&op.lhs), wide(&op.rhs)),
            Op::AddScalar(op) => self.with_scalar("add", op),
            Op::SubScalar(op) => self.with_scalar("subtract", op),
            Op::MulScalar(op) => self.with_scalar("multiply", op),
            Op::DivScalar(op) => self.with_scalar("divide", op),
            Op::PowiScalar(op) => self.with_scalar("power", op),
            Op::RemScalar(op) => modulo(wide(&op.lhs), self.scalar(op.rhs)),
            Op::ClampMin(op) => self.with_scalar("maximum", op),
            Op::ClampMax(op) => self.with_scalar("minimum", op),
            Op::Clamp(op) => wide(&op.tensor).max(self.scalar(op.min)).min(self.scalar(op.max)),
            Op::Abs(op) => wide(&op.input).abs(),
            Op::Neg(op) => self.unary("negate", op),
            Op::Sign(op) if op.input.dtype.is_uint() => wide(&op.input).min(1.0),
            Op::Sign(op) => self.unary("sign", op),
            Op::Full(op) => self.scalar(op.value).cast(op.out.dtype).expand(&op.out.shape),
            Op::Pad(op) => self.pad(op),

            Op::Greater(op) => compare("GT", op),
            Op::GreaterEqual(op) => compare("GE", op),
            Op::Lower(op) => compare("LT", op),
            Op::LowerEqual(op) => compare("LE", op),
            Op::GreaterElem(op) => compare_scalar("GT", op),
            Op::GreaterEqualElem(op) => compare_scalar("GE", op),
            Op::LowerElem(op) => compare_scalar("LT", op),
            Op::LowerEqualElem(op) => compare_scalar("LE", op),

            Op::Sum(op) => wide(&op.input).fold_all(Fold::Sum),
            Op::Prod(op) => wide(&op.input).fold_all(Fold::Product),
            Op::Max(op) => wide(&op.input).fold_all(Fold::Max),
            Op::Min(op) => wide(&op.input).fold_all(Fold::Min),
            Op::MaxAbs(op) => wide(&op.input).abs().fold_all(Fold::Max),
            Op::Mean(op) => wide(&op.input).fold_all(Fold::Sum) / op.input.shape.num_elements() as f64,
            Op::SumDim(op) => self.sum(&op.input, &[op.axis]),
            Op::SumDims(op) => self.sum(&op.input, &op.axes),
            Op::ProdDim(op) => wide(&op.input).fold(Fold::Product, [op.axis]),
            Op::MaxDim(op) => wide(&op.input).fold(Fold::Max, [op.axis]),
            Op::MinDim(op) => wide(&op.input).fold(Fold::Min, [op.axis]),
            Op::MaxAbsDim(op) => wide(&op.input).abs().fold(Fold::Max, [op.axis]),
            Op::MeanDim(op) => wide(&op.input).mean(op.axis),
            Op::ArgMax(op) => index_of(Fold::Max, wide(&op.input), op.axis),
            Op::ArgMin(op) => index_of(Fold::Min, wide(&op.input), op.axis),
            Op::MaxDimWithIndices(op) => return with_indices(Fold::Max, op),
            Op::MinDimWithIndices(op) => return with_indices(Fold::Min, op),
            Op::CumSum(op) => self.cumulative(Fold::Sum, op),
            Op::CumProd(op) => self.cumulative(Fold::Product, op),
            Op::CumMax(op) => self.cumulative(Fold::Max, op),
            Op::CumMin(op) => self.cumulative(Fold::Min, op),
            _ => return None,
        }])
    }

    pub(super) fn float(&self, op: &FloatOperationIr) -> Lowered<'f> {
        use FloatOperationIr as Op;
        let wide = |tensor| self.wide(tensor);
        Some(vec![match op {
            Op::Exp(op) => self.unary("exponential", op),
            Op::Log(op) => self.unary("log", op),
            Op::Log1p(op) => self.unary("log_plus_one", op),
            Op::Sqrt(op) => self.unary("sqrt", op),
            Op::Cos(op) => self.unary("cosine", op),
            Op::Sin(op) => self.unary("sine", op),
            Op::Tan(op) => self.unary("tan", op),
            Op::Tanh(op) => self.unary("tanh", op),
            Op::Round(op) => self.unary("round_nearest_even", op),
            Op::Floor(op) => self.unary("floor", op),
            Op::Ceil(op) => self.unary("ceil", op),
            Op::Trunc(op) => wide(&op.input).abs().unary("floor") * self.unary("sign", op),
            Op::Erf(op) => wide(&op.input).chlo("erf"),
            Op::Cosh(op) => wide(&op.input).chlo("cosh"),
            Op::Sinh(op) => wide(&op.input).chlo("sinh"),
            Op::ArcCos(op) => wide(&op.input).chlo("acos"),
            Op::ArcCosh(op) => wide(&op.input).chlo("acosh"),
            Op::ArcSin(op) => wide(&op.input).chlo("asin"),
            Op::ArcSinh(op) => wide(&op.input).chlo("asinh"),
            Op::ArcTan(op) => wide(&op.input).chlo("atan"),
            Op::ArcTanh(op) => wide(&op.input).chlo("atanh"),
            Op::ArcTan2(op) => self.binary("atan2", op),
            Op::Powf(op) => self.binary("power", op),
            Op::PowfScalar(op) => self.with_scalar("power", op),
            Op::Hypot(op) => hypotenuse(wide(&op.lhs).abs(), wide(&op.rhs).abs()),
            Op::Recip(op) => wide(&op.input).scalar(1.0) / wide(&op.input),
            Op::IsNan(op) => wide(&op.input).is_nan(),
            Op::IsInf(op) => wide(&op.input).abs().compare("EQ", f64::INFINITY),
            Op::IntoInt(op) => self.get(&op.input),
            Op::Matmul(op) => matmul(self.get(&op.lhs), self.get(&op.rhs)),
            _ => return None,
        }])
    }

    pub(super) fn int(&self, op: &IntOperationIr) -> Lowered<'f> {
        use IntOperationIr as Op;
        let right = |is_unsigned| if is_unsigned { "shift_right_logical" } else { "shift_right_arithmetic" };
        Some(vec![match op {
            Op::IntoFloat(op) => self.get(&op.input),
            Op::Matmul(op) => matmul(self.get(&op.lhs), self.get(&op.rhs)),
            Op::BitwiseNot(op) => self.unary("not", op),
            Op::BitwiseAnd(op) => self.binary("and", op),
            Op::BitwiseOr(op) => self.binary("or", op),
            Op::BitwiseXor(op) => self.binary("xor", op),
            Op::BitwiseLeftShift(op) => self.binary("shift_left", op),
            Op::BitwiseRightShift(op) => self.binary(right(op.lhs.dtype.is_uint()), op),
            Op::BitwiseAndScalar(op) => self.with_scalar("and", op),
            Op::BitwiseOrScalar(op) => self.with_scalar("or", op),
            Op::BitwiseXorScalar(op) => self.with_scalar("xor", op),
            Op::BitwiseLeftShiftScalar(op) => self.with_scalar("shift_left", op),
            Op::BitwiseRightShiftScalar(op) => self.with_scalar(right(op.lhs.dtype.is_uint()), op),
        }])
    }

    pub(super) fn bool(&self, op: &BoolOperationIr) -> Lowered<'f> {
        use BoolOperationIr as Op;
        Some(vec![match op {
            Op::IntoFloat(op) | Op::IntoInt(op) => self.get(&op.input),
            Op::Not(op) => self.unary("not", op),
            Op::And(op) => self.binary("and", op),
            Op::Or(op) => self.binary("or", op),
            Op::Xor(op) => self.binary("xor", op),
        }])
    }

    fn unary(&self, name: &str, op: &UnaryOpIr) -> Value<'f> {
        self.wide(&op.input).unary(name)
    }

    fn binary(&self, name: &str, op: &BinaryOpIr) -> Value<'f> {
        self.wide(&op.lhs).binary(name, self.wide(&op.rhs))
    }

    fn with_scalar(&self, name: &str, op: &ScalarOpIr) -> Value<'f> {
        self.wide(&op.lhs).binary(name, self.scalar(op.rhs))
    }

    fn sum(&self, tensor: &TensorIr, axes: &[usize]) -> Value<'f> {
        let plainly = || self.wide(tensor).fold(Fold::Sum, axes.iter().copied());
        self.summed_products(tensor, axes).unwrap_or_else(plainly)
    }

    /// Folds each element with all those before it.
    fn cumulative(&self, fold: Fold, DimOpIr { input, axis, .. }: &DimOpIr) -> Value<'f> {
        let (size, mut windows) = (input.shape[*axis].max(1), vec![Window::POINT; input.shape.len()]);
        windows[*axis] = Window { size, before: size as isize - 1, ..Window::POINT };
        self.wide(input).fold_windows(fold, &windows, &input.shape)
    }

    fn pad(&self, PadOpIr { input, padding, mode, out }: &PadOpIr) -> Value<'f> {
        // Axes without an entry are the first ones.
        let skipped = input.shape.len() - padding.len();
        let before = |axis: usize| axis.checked_sub(skipped).map_or(0, |entry| padding[entry].0);
        let axes = 0..input.shape.len();
        if let PadModeIr::Constant(filler) = mode {
            let placing =
                |axis| Padding::placing(input.shape[axis], before(axis) as isize, 1, out.shape[axis]);
            return self.get(input).pad(&Vec::from_iter(axes.map(placing)), self.scalar(*filler));
        }
        axes.filter(|&axis| out.shape[axis] > input.shape[axis]).fold(self.get(input), |x, axis| {
            let last = (input.shape[axis] - 1) as f64;
            let places = self.function.iota(&[out.shape[axis]], 0) - before(axis) as f64;
            let sources = match mode {
                PadModeIr::Reflect => -(places.abs() - last).abs() + last,
                _ => places.max(0.0).min(last),
            };
            indexing::select(x, axis, sources)
        })
    }
}

/// The remainder with the divisor's sign. StableHLO's has the dividend's.
fn modulo<'f>(dividend: Value<'f>, divisor: Value<'f>) -> Value<'f> {
    let rest = dividend.binary("remainder", divisor);
    let has_other_sign = rest.compare("NE", 0.0) & (rest.compare("LT", 0.0) ^ divisor.compare("LT", 0.0));
    rest.replace(has_other_sign, rest + divisor)
}

/// The hypotenuse of two magnitudes. It does not square the larger, which could overflow.
fn hypotenuse<'f>(one: Value<'f>, other: Value<'f>) -> Value<'f> {
    let (long, short) = (one.max(other), one.min(other));
    let ratio = (short / long).replace(short.compare("EQ", long), 1.0);
    long * (ratio * ratio + 1.0).unary("sqrt")
}

/// The first index of the largest or the smallest element, or of a NaN.
fn index_of(fold: Fold, x: Value, axis: usize) -> Value {
    let is_best = x.compare("EQ", x.fold(fold, [axis])) | x.is_nan();
    x.function.iota(&x.shape(), axis).replace(is_best.unary("not"), f64::INFINITY).fold(Fold::Min, [axis])
}
