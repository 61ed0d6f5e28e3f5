//! Slices of f32 or bf16. A kernel widens a piece that fits the cache, and computes in f32.

use std::ops::{Deref, Range};

use burn::tensor::{DType, bf16};

use crate::scratch::Scratch;
use crate::vector::vectorized;

#[derive(Clone, Copy)]
pub(crate) enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
}

impl<'a> Floats<'a> {
    pub(crate) fn from_bytes(bytes: &'a [u8], dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16(bytemuck::cast_slice(bytes)),
            _ => Self::F32(bytemuck::cast_slice(bytes)),
        }
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32(_) => DType::F32,
            Self::Bf16(_) => DType::BF16,
        }
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    #[inline(always)]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(values) => Self::Bf16(&values[range]),
        }
    }

    /// The piece at `index`, of those that are `length` long. The last may be shorter.
    #[inline(always)]
    pub(crate) fn chunk(self, index: usize, length: usize) -> Self {
        self.slice(index * length..self.len().min((index + 1) * length))
    }

    pub(crate) fn widened(self) -> Widened<'a> {
        if let Self::F32(values) = self {
            return Widened::Borrowed(values);
        }
        let mut copy = Scratch::new(self.len());
        vectorized(
            #[inline(always)]
            || self.widen_into(&mut copy),
        );
        Widened::Copied(copy)
    }

    #[inline(always)]
    pub(crate) fn widen_into(self, target: &mut [f32]) {
        match self {
            Self::F32(values) => target.copy_from_slice(values),
            Self::Bf16(values) => {
                for (target, &value) in target.iter_mut().zip(values) {
                    *target = widen(value);
                }
            }
        }
    }
}

impl<'a> From<&'a [f32]> for Floats<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::F32(values)
    }
}

pub(crate) enum Widened<'a> {
    Borrowed(&'a [f32]),
    Copied(Scratch),
}

impl Deref for Widened<'_> {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        match self {
            Self::Borrowed(values) => values,
            Self::Copied(values) => values,
        }
    }
}

/// `bf16::to_f32` without its branch.
#[inline(always)]
pub fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// `bf16::from_f32` without its branches: to the nearest, and to the even one in a tie.
#[inline(always)]
pub fn round(value: f32) -> bf16 {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | QUIET } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    bf16::from_bits((rounded >> 16) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_has_the_bits_of_burns_cast() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                assert_eq!(round(value).to_bits(), bf16::from_f32(value).to_bits(), "{value}");
            }
        }
    }
}
