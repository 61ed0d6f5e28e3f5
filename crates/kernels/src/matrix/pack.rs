//! Copies a block of a factor into the order in which the microkernel reads it.
//!
//! A packed element is a *word* of 32 bits: one f32, or for a paired microkernel two bf16 that follow each other
//! along the depth. Words are only ever moved, so both kinds are kept as f32.

use pulp::Arch;

use super::Matrix;
use super::microkernel::Microkernel;
use super::transpose::{LINES, Strip, for_each_column};
use crate::floats::{Floats, round};
use crate::scratch::Scratch;
use crate::vector::vectorized;

/// The words of a left factor, row by row.
pub(super) struct Rows<'a> {
    pub(super) words: &'a [f32],
    pub(super) stride: usize,
    pub(super) count: usize,
    pub(super) depth: usize,
}

impl Microkernel {
    /// The words that hold so many elements along the depth.
    pub(super) fn words(self, depth: usize) -> usize {
        if self.is_paired { depth.div_ceil(2) } else { depth }
    }

    /// The rows of a left factor, if they are already words.
    pub(super) fn rows_in_place(self, left: Matrix<'_>) -> Option<Rows<'_>> {
        let (words, stride) = match (left.values, self.is_paired) {
            _ if left.is_transposed => return None,
            (Floats::F32(values), false) => (values, left.stride),
            (Floats::Bf16(values), true) if (left.stride | left.length).is_multiple_of(2) => {
                (bytemuck::try_cast_slice(values).ok()?, left.stride / 2)
            }
            _ => return None,
        };
        Some(Rows { words, stride, count: left.lines, depth: self.words(left.length) })
    }

    pub(super) fn pack_left<'s>(self, left: Matrix, scratch: &'s mut Option<Scratch>) -> Rows<'s> {
        let (count, depth) = (left.shape()[0], self.words(left.shape()[1]));
        // An odd number of cache lines, so that the rows do not compete for the same sets.
        let stride = (depth.div_ceil(16) | 1) * 16;
        drop(scratch.take());
        let words = &mut scratch.insert(Scratch::new(count * stride))[..];
        let (lines, arch) = (Lines { matrix: left.transposed(), is_paired: self.is_paired }, Arch::new());
        vectorized(
            #[inline(always)]
            || {
                if !left.is_transposed {
                    for (row, words) in words.chunks_exact_mut(stride).enumerate() {
                        lines.convert(row, &mut words[..depth]);
                    }
                    return;
                }
                let (strips, mut converted) = (words.as_chunks_mut().0, lines.scratch());
                for group in 0..depth.div_ceil(LINES) {
                    for_each_column(
                        arch,
                        lines.group(group, &mut converted),
                        #[inline(always)]
                        |row, strip| strips[row * (stride / LINES) + group] = strip,
                    );
                }
            },
        );
        Rows { words, stride, count, depth }
    }

    /// The words that [`pack_right`](Self::pack_right) writes.
    pub(super) fn packed_length(self, [depth, width]: [usize; 2]) -> usize {
        self.words(depth) * width.next_multiple_of(self.width)
    }

    /// Cuts a right factor into panels as wide as a tile, each with its rows side by side.
    pub(super) fn pack_right(self, right: Matrix, panels: &mut [f32]) {
        let (depth, width) = (self.words(right.shape()[0]), right.shape()[1]);
        let panels = &mut panels[..self.packed_length(right.shape())];
        // What is left in the padding could be subnormal, and so slow.
        panels[width / self.width * self.width * depth..].fill(0.0);
        let (strips, across): (&mut [Strip], _) = (panels.as_chunks_mut().0, self.width / LINES);
        let (lines, arch) = (Lines { matrix: right, is_paired: self.is_paired }, Arch::new());
        let mut converted = lines.scratch();
        vectorized(
            #[inline(always)]
            || {
                if right.is_transposed {
                    for group in 0..width.div_ceil(LINES) {
                        let strips = &mut strips[group / across * depth * across + group % across..];
                        for_each_column(
                            arch,
                            lines.group(group, &mut converted),
                            #[inline(always)]
                            |row, strip| strips[row * across] = strip,
                        );
                    }
                    return;
                }
                for group in 0..depth.div_ceil(LINES) {
                    let rows = lines.group(group, &mut converted);
                    let rows = &rows[..LINES.min(depth - group * LINES)];
                    let panels = &mut strips.as_flattened_mut()[group * LINES * self.width..];
                    match self.width {
                        8 => scatter::<8>(rows, panels, depth),
                        16 => scatter::<16>(rows, panels, depth),
                        _ => scatter::<32>(rows, panels, depth),
                    }
                }
            },
        );
    }
}

/// Shares out some rows among panels that are `WIDTH` wide and `depth` deep.
#[inline(always)]
fn scatter<const WIDTH: usize>(rows: &[&[f32]], panels: &mut [f32], depth: usize) {
    let (strips, whole) = (panels.as_chunks_mut::<WIDTH>().0, rows[0].len() / WIDTH);
    for panel in 0..whole {
        for (strip, row) in strips[panel * depth..].iter_mut().zip(rows) {
            *strip = row.as_chunks().0[panel];
        }
    }
    if rows[0].len() > whole * WIDTH {
        for (strip, row) in strips[whole * depth..].iter_mut().zip(rows) {
            strip[..row.len() % WIDTH].copy_from_slice(&row[whole * WIDTH..]);
        }
    }
}

/// The lines of a `[depth, width]` matrix as words. They are its columns if it is transposed.
#[derive(Clone, Copy)]
struct Lines<'a> {
    matrix: Matrix<'a>,
    is_paired: bool,
}

impl<'a> Lines<'a> {
    /// How many there are, and their length.
    #[inline(always)]
    fn shape(self) -> [usize; 2] {
        let Matrix { lines, length, is_transposed, .. } = self.matrix;
        match (self.is_paired, is_transposed) {
            (false, _) => [lines, length],
            (true, false) => [lines.div_ceil(2), length],
            (true, true) => [lines, length.div_ceil(2)],
        }
    }

    /// Room for a group of lines, unless they are words already.
    fn scratch(self) -> Option<Scratch> {
        let are_words = !self.is_paired && matches!(self.matrix.values, Floats::F32(_));
        (!are_words).then(|| Scratch::new(LINES * self.shape()[1]))
    }

    /// Eight lines. The last line stands in for those after it.
    #[inline(always)]
    fn group<'s>(self, group: usize, scratch: &'s mut Option<Scratch>) -> [&'s [f32]; LINES]
    where
        'a: 's,
    {
        let ([count, length], mut lines) = (self.shape(), [&[][..]; LINES]);
        let mut rooms = scratch.as_mut().map(|scratch| scratch.chunks_exact_mut(length));
        for (index, line) in (group * LINES..).zip(&mut lines) {
            let index = index.min(count - 1);
            if let Some(room) = rooms.as_mut().and_then(Iterator::next) {
                self.convert(index, room);
                *line = room;
            } else if let Floats::F32(words) = self.matrix.line(index) {
                *line = words;
            }
        }
        lines
    }

    #[inline(always)]
    fn convert(self, index: usize, words: &mut [f32]) {
        let matrix = self.matrix;
        if !self.is_paired {
            return matrix.line(index).widen_into(words);
        }
        let words: &mut [u32] = bytemuck::cast_slice_mut(words);
        if matrix.is_transposed {
            words[words.len() - 1] = 0;
            let halves = bytemuck::cast_slice_mut(words).iter_mut();
            return zip_rounded(
                halves,
                matrix.line(index),
                #[inline(always)]
                |half, bits| *half = bits,
            );
        }
        zip_rounded(
            words.iter_mut(),
            matrix.line(2 * index),
            #[inline(always)]
            |word, low| *word = low.into(),
        );
        if 2 * index + 1 < matrix.lines {
            zip_rounded(
                words.iter_mut(),
                matrix.line(2 * index + 1),
                #[inline(always)]
                |word, high| *word |= u32::from(high) << 16,
            );
        }
    }
}

/// Gives `store` each target with the bits of its value in bf16.
#[inline(always)]
fn zip_rounded<T>(targets: std::slice::IterMut<T>, values: Floats, store: impl Fn(&mut T, u16)) {
    match values {
        Floats::F32(values) => {
            for (target, &value) in targets.zip(values) {
                store(target, round(value).to_bits());
            }
        }
        Floats::Bf16(values) => {
            for (target, value) in targets.zip(values) {
                store(target, value.to_bits());
            }
        }
    }
}
