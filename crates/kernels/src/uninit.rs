//! An uninitialized buffer, of which each thread writes its own part.
//!
//! `vec![0.0; n]` would clear it all on one thread, while the other threads wait.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;

use crate::threads;

pub(crate) struct UninitBuffer<T> {
    values: Box<[MaybeUninit<T>]>,
    written: AtomicUsize,
}

pub(crate) struct Part<'a, T> {
    values: &'a mut [MaybeUninit<T>],
    written: &'a AtomicUsize,
}

impl<T: Pod> UninitBuffer<T> {
    pub(crate) fn new(length: usize) -> Self {
        Self { values: Box::new_uninit_slice(length), written: AtomicUsize::new(0) }
    }

    pub(crate) fn parts(&mut self, length: usize) -> impl ExactSizeIterator<Item = Part<'_, T>> {
        *self.written.get_mut() = 0;
        self.values.chunks_mut(length).map(|values| Part { values, written: &self.written })
    }

    pub(crate) fn into_vec(self) -> Vec<T> {
        assert_eq!(self.written.into_inner(), self.values.len(), "every part is written");
        // SAFETY: the parts do not overlap and each counts once, so all of the buffer has been written.
        unsafe { self.values.assume_init() }.into_vec()
    }
}

impl<'a, T: Pod> Part<'a, T> {
    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    /// # Safety
    /// `write` must write every element.
    #[inline(always)]
    pub(crate) unsafe fn written(self, write: impl FnOnce(&mut [MaybeUninit<T>])) -> &'a mut [T] {
        write(self.values);
        self.written.fetch_add(self.values.len(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.values.assume_init_mut() }
    }

    pub(crate) fn zeroed(self) -> &'a mut [T] {
        // SAFETY: it fills the slice, and zeros are a valid `Pod`.
        unsafe { self.written(|values| values.fill(MaybeUninit::zeroed())) }
    }

    /// Fills it with `combine` of each pair of elements.
    #[inline(always)]
    pub(crate) fn combined(self, [left, right]: [&[T]; 2], combine: &impl Fn(T, T) -> T) {
        assert_eq!([left.len(), right.len()], [self.len(); 2]);
        // SAFETY: there is a pair for every element.
        unsafe {
            self.written(
                #[inline(always)]
                |values| {
                    for ((value, &left), &right) in values.iter_mut().zip(left).zip(right) {
                        value.write((*combine)(left, right));
                    }
                },
            )
        };
    }

    /// Fills it with `pieces`, one after another.
    pub(crate) fn concatenated<'p>(self, pieces: impl Iterator<Item = &'p [T]>) {
        let write = |mut rest: &mut [MaybeUninit<T>]| {
            pieces.for_each(|piece| {
                rest.split_off_mut(..piece.len()).expect("the pieces fit").write_copy_of_slice(piece);
            });
            assert!(rest.is_empty(), "the pieces fill the part");
        };
        // SAFETY: `write` panics unless it has written every element.
        unsafe { self.written(write) };
    }
}

/// The `count` parts of a buffer that may not exist, such as the gradient of a frozen input.
pub(crate) fn optional_parts<T: Pod>(
    buffer: &mut Option<UninitBuffer<T>>,
    length: usize,
    count: usize,
) -> impl ExactSizeIterator<Item = Option<Part<'_, T>>> {
    let mut parts = buffer.as_mut().map(|buffer| buffer.parts(length));
    (0..count).map(move |_| parts.as_mut()?.next())
}

/// Zeros, which all threads help to write.
pub(crate) fn zeros(length: usize) -> Vec<f32> {
    let mut zeros = UninitBuffer::new(length);
    threads::map(zeros.parts(4 * threads::ELEMENTS_IN_TASK), |_, part| _ = part.zeroed());
    zeros.into_vec()
}
