//! Constants, and instructions that treat each element alone. Their operands are broadcast as in burn.

use std::ops;

use burn::tensor::{BoolStore, DType};

use super::{Function, Value};

impl Function {
    /// `literal` is in MLIR's syntax: one element for all, or nested lists.
    pub(crate) fn constant(&self, literal: &str, shape: &[usize], dtype: DType) -> Value<'_> {
        let result = self.declare(shape, dtype);
        let value = format!("{{value = dense<{literal}> : {}}}", result.type_name());
        self.write(&[result], "stablehlo.constant", &[], &value);
        result
    }

    pub(crate) fn scalar(&self, value: f64, dtype: DType) -> Value<'_> {
        match dtype {
            // Bits are the only way to write an infinity.
            DType::F64 => self.constant(&format!("0x{:016X}", value.to_bits()), &[], dtype),
            _ if dtype.is_float() => {
                self.constant(&format!("0x{:08X}", (value as f32).to_bits()), &[], DType::F32).cast(dtype)
            }
            DType::Bool(_) => self.constant(&(value != 0.0).to_string(), &[], dtype),
            _ => {
                let bits = 8 * dtype.size();
                let (least, end) =
                    if dtype.is_uint() { (0, 1 << bits) } else { (-1 << (bits - 1), 1 << (bits - 1)) };
                self.constant(&(value as i128).clamp(least, end - 1).to_string(), &[], dtype)
            }
        }
    }
}

/// A value, or a number that takes the type of the value that it meets.
pub(crate) trait Operand<'f> {
    fn typed_like(self, other: Value<'f>) -> Value<'f>;
}

impl<'f> Operand<'f> for Value<'f> {
    fn typed_like(self, other: Value<'f>) -> Value<'f> {
        self.cast(other.dtype())
    }
}

impl<'f> Operand<'f> for f64 {
    fn typed_like(self, other: Value<'f>) -> Value<'f> {
        other.function.scalar(self, other.dtype())
    }
}

impl<'f> Value<'f> {
    pub(crate) fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            self
        } else {
            self.function.emit("convert", &[self], "", &self.shape(), dtype)
        }
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self.dtype(), DType::F16 | DType::BF16)
    }

    /// A 16-bit float as f32, and anything else as it is.
    pub(crate) fn widen(self) -> Self {
        if self.is_half() { self.cast(DType::F32) } else { self }
    }

    pub(crate) fn unary(self, name: &str) -> Self {
        self.function.emit(name, &[self], "", &self.shape(), self.dtype())
    }

    /// A function of CHLO, the dialect that plugins expand into StableHLO.
    pub(crate) fn chlo(self, name: &str) -> Self {
        let result = self.function.declare(&self.shape(), self.dtype());
        self.function.write(&[result], &format!("chlo.{name}"), &[self], "");
        result
    }

    pub(crate) fn binary(self, name: &str, other: impl Operand<'f>) -> Self {
        let (operands, shape) = broadcast([self, other.typed_like(self)]);
        self.function.emit(name, &operands, "", &shape, self.dtype())
    }

    /// `direction` is `EQ`, `NE`, `LT`, `LE`, `GT` or `GE`.
    pub(crate) fn compare(self, direction: &str, other: impl Operand<'f>) -> Self {
        let (operands, shape) = broadcast([self, other.typed_like(self)]);
        let direction = format!("{{comparison_direction = #stablehlo<comparison_direction {direction}>}}");
        self.function.emit("compare", &operands, &direction, &shape, DType::Bool(BoolStore::Native))
    }

    /// `other` where `mask` is true, and this elsewhere.
    pub(crate) fn replace(self, mask: Self, other: impl Operand<'f>) -> Self {
        let (operands, shape) = broadcast([mask, other.typed_like(self), self]);
        self.function.emit("select", &operands, "", &shape, self.dtype())
    }

    pub(crate) fn is_nan(self) -> Self {
        self.compare("NE", self)
    }

    pub(crate) fn max(self, other: impl Operand<'f>) -> Self {
        self.binary("maximum", other)
    }

    pub(crate) fn min(self, other: impl Operand<'f>) -> Self {
        self.binary("minimum", other)
    }

    pub(crate) fn exp(self) -> Self {
        self.unary("exponential")
    }

    pub(crate) fn abs(self) -> Self {
        if self.dtype().is_uint() { self } else { self.unary("abs") }
    }
}

fn broadcast<const N: usize>(values: [Value; N]) -> ([Value; N], Vec<usize>) {
    let mut shape = vec![1; values.iter().map(|value| value.rank()).max().unwrap_or(0)];
    for value in values {
        let stretched = shape.iter_mut().rev().zip(value.shape().into_iter().rev());
        stretched.filter(|(_, own)| *own != 1).for_each(|(size, own)| *size = own);
    }
    (values.map(|value| value.expand(&shape)), shape)
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $name:literal),*) => {$(
        impl<'f, T: Operand<'f>> ops::$trait<T> for Value<'f> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary($name, other)
            }
        }
    )*};
}

operators! {
    Add::add => "add",
    Sub::sub => "subtract",
    Mul::mul => "multiply",
    Div::div => "divide",
    BitAnd::bitand => "and",
    BitOr::bitor => "or",
    BitXor::bitxor => "xor"
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary("negate")
    }
}
