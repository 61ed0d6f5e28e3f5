//! A new buffer, of which each thread writes its own part.
//!
//! `vec![0.0; n]` would clear it all on one thread, which costs a pass over memory that nothing overlaps.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;

pub(crate) struct Fresh<T> {
    values: Box<[MaybeUninit<T>]>,
    written: AtomicUsize,
}

pub(crate) struct Part<'a, T> {
    values: &'a mut [MaybeUninit<T>],
    written: &'a AtomicUsize,
}

impl<T: Pod> Fresh<T> {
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

    /// Fills it with `convert` of each of `sources`.
    #[inline(always)]
    pub(crate) fn mapped(self, sources: &[T], convert: impl Fn(T) -> T) {
        assert_eq!(sources.len(), self.len());
        // SAFETY: there is a source for every element.
        unsafe {
            self.written(
                #[inline(always)]
                |values| {
                    for (value, &source) in values.iter_mut().zip(sources) {
                        value.write(convert(source));
                    }
                },
            )
        };
    }
}
