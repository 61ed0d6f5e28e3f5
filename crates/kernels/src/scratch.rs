//! Temporary buffers. A thread reuses its own, which are then in its cache and need no clearing.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

const FLOATS_IN_LINE: usize = 16;
/// These bound what a thread holds between kernels, to 8 MiB.
const MOST_LINES_KEPT: usize = 1 << 17;
const MOST_BUFFERS_KEPT: usize = 48;

/// Aligned, because a vector that straddled two cache lines would take two loads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; FLOATS_IN_LINE]);

thread_local! {
    /// The most recently used is last.
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Scratch {
    lines: Vec<CacheLine>,
    length: usize,
}

impl Scratch {
    /// It holds whatever its last user left.
    pub(crate) fn new(length: usize) -> Self {
        let needed = length.div_ceil(FLOATS_IN_LINE);
        let spare = SPARE.with_borrow_mut(|spare| {
            let large_enough = (0..spare.len()).rev().filter(|&index| spare[index].len() >= needed);
            let index = large_enough.min_by_key(|&index| spare[index].len())?;
            Some(spare.remove(index))
        });
        Self { lines: spare.unwrap_or_else(|| vec![CacheLine::zeroed(); needed]), length }
    }

    pub(crate) fn zeros(length: usize) -> Self {
        let mut zeros = Self::new(length);
        zeros.fill(0.0);
        zeros
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        if lines.len() <= MOST_LINES_KEPT {
            SPARE.with_borrow_mut(|spare| {
                spare.push(lines);
                while spare.len() > MOST_BUFFERS_KEPT
                    || spare.iter().map(Vec::len).sum::<usize>() > MOST_LINES_KEPT
                {
                    spare.remove(0);
                }
            });
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.length]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.length]
    }
}
