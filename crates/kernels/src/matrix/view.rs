//! Matrices within slices.

use std::ops::Range;

/// Rearranging this many lines side by side writes whole runs of cache lines, and still reads few enough streams.
pub(super) const LINES_AT_ONCE: usize = 8;

/// Where each line of a matrix begins.
#[derive(Clone, Copy)]
enum Starts<'a> {
    Every(usize),
    At(&'a [usize]),
}

impl Starts<'_> {
    #[inline(always)]
    fn of(self, line: usize) -> usize {
        match self {
            Self::Every(stride) => line * stride,
            Self::At(starts) => starts[line],
        }
    }
}

/// A matrix of contiguous lines, which are its rows until it is transposed.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    values: &'a [f32],
    starts: Starts<'a>,
    lines: usize,
    length: usize,
    pub(super) is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub(crate) fn new(values: &'a [f32], width: usize) -> Self {
        let lines = values.len() / width;
        Self { values, starts: Starts::Every(width), lines, length: width, is_transposed: false }
    }

    /// Its rows may overlap.
    pub(crate) fn with_rows_at(values: &'a [f32], starts: &'a [usize], width: usize) -> Self {
        Self { values, starts: Starts::At(starts), lines: starts.len(), length: width, is_transposed: false }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub(crate) fn shape(self) -> [usize; 2] {
        if self.is_transposed { [self.length, self.lines] } else { [self.lines, self.length] }
    }

    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.shape()[0], "the rows are within the matrix");
        let from = |start: usize| &self.values[start..];
        match (self.is_transposed, self.starts) {
            (true, _) => Self { values: from(rows.start), length: rows.len(), ..self },
            (_, Starts::Every(stride)) => {
                Self { values: from(rows.start * stride), lines: rows.len(), ..self }
            }
            (_, Starts::At(starts)) => Self { lines: rows.len(), starts: Starts::At(&starts[rows]), ..self },
        }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    #[inline(always)]
    pub(super) fn line(self, index: usize) -> &'a [f32] {
        &self.values[self.starts.of(index)..][..self.length]
    }

    /// `N` lines and how many of them exist. The last line stands in for the others.
    #[inline(always)]
    pub(super) fn lines_from<const N: usize>(self, first: usize) -> ([&'a [f32]; N], usize) {
        let mut lines = [&[][..]; N];
        for (line, index) in lines.iter_mut().zip(first..) {
            *line = self.line(index.min(self.lines - 1));
        }
        (lines, N.min(self.lines - first))
    }
}

/// The rows that a product goes to.
pub(crate) struct Target<'a, T = f32> {
    values: &'a mut [T],
    starts: Starts<'a>,
    pub(super) width: usize,
}

impl<'a, T> Target<'a, T> {
    pub(crate) fn new(values: &'a mut [T], width: usize) -> Self {
        Self { values, starts: Starts::Every(width), width }
    }

    /// Rows that overlap add up.
    pub(crate) fn with_rows_at(values: &'a mut [T], starts: &'a [usize], width: usize) -> Self {
        Self { values, starts: Starts::At(starts), width }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        Self { values: &mut self.values[columns.start..], starts: self.starts, width: columns.len() }
    }

    /// Everything from one element on, and the stride, if the rows have one.
    #[inline(always)]
    pub(super) fn evenly_from(&mut self, row: usize, column: usize) -> Option<(&mut [T], usize)> {
        let Starts::Every(stride) = self.starts else { return None };
        Some((&mut self.values[row * stride + column..], stride))
    }

    #[inline(always)]
    pub(super) fn row(&mut self, index: usize) -> &mut [T] {
        &mut self.values[self.starts.of(index)..][..self.width]
    }
}
