//! Matrices within slices.

use std::ops::Range;

use crate::floats::{Floats, widen};

/// A matrix of contiguous lines, which are its rows until it is transposed.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) values: Floats<'a>,
    pub(super) stride: usize,
    pub(super) lines: usize,
    pub(super) length: usize,
    pub(super) is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub(crate) fn new(values: impl Into<Floats<'a>>, width: usize) -> Self {
        let values = values.into();
        Self { values, stride: width, lines: values.len() / width, length: width, is_transposed: false }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub(crate) fn shape(self) -> [usize; 2] {
        if self.is_transposed { [self.length, self.lines] } else { [self.lines, self.length] }
    }

    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.shape()[0], "the rows are within the matrix");
        let from = |start: usize| self.values.slice(start.min(self.values.len())..self.values.len());
        match self.is_transposed {
            true => Self { values: from(rows.start), length: rows.len(), ..self },
            false => Self { values: from(rows.start * self.stride), lines: rows.len(), ..self },
        }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    #[inline(always)]
    pub(super) fn at(self, row: usize, column: usize) -> f32 {
        let index = if self.is_transposed { column * self.stride + row } else { row * self.stride + column };
        match self.values {
            Floats::F32(values) => values[index],
            Floats::Bf16(values) => widen(values[index]),
        }
    }

    #[inline(always)]
    pub(super) fn line(self, index: usize) -> Floats<'a> {
        self.values.slice(index * self.stride..index * self.stride + self.length)
    }
}

/// `0..count` in pieces of `length`. The last may be shorter.
pub(crate) fn ranges(count: usize, length: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    (0..count).step_by(length).map(move |first| first..count.min(first + length))
}

/// The rows and the columns of each `block` of a matrix, row by row.
pub(super) fn grid([height, width]: [usize; 2], block: [usize; 2]) -> Vec<[Range<usize>; 2]> {
    let across = |rows: Range<usize>| ranges(width, block[1]).map(move |columns| [rows.clone(), columns]);
    ranges(height, block[0]).flat_map(across).collect()
}
