//! What the operations promise not to allocate or keep.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::ConvOptions;
use fulmen_kernels::ops::{self, Attention, CrossEntropy, Weight};

use crate::harness::{device, generator, noise, on_threads, portable_device};
use crate::linear::{adapted, quantize};

/// In bytes, on one thread.
#[derive(Clone, Copy, Debug)]
struct Usage {
    held: isize,
    peak: isize,
    /// In buffers, which leaves out the bookkeeping of burn's graphs. That varies with what other tests do.
    allocated: isize,
}

const SMALLEST_BUFFER: isize = 64 << 10;
const NONE: Usage = Usage { held: 0, peak: 0, allocated: 0 };

thread_local! {
    static USAGE: Cell<Usage> = const { Cell::new(NONE) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let Usage { held, peak, allocated } = USAGE.get();
    USAGE.set(Usage {
        held: held + bytes,
        peak: peak.max(held + bytes),
        allocated: allocated + if bytes >= SMALLEST_BUFFER { bytes } else { 0 },
    });
}

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// `held` includes the result.
fn usage<T>(work: impl FnOnce() -> T + Send) -> Usage {
    on_threads(1, || {
        USAGE.set(NONE);
        let _result = work();
        USAGE.get()
    })
}

fn bytes(shape: &[usize]) -> isize {
    4 * shape.iter().product::<usize>() as isize
}

/// Freezing each input in turn must save at least the memory of its gradient.
fn check_freezing<const D: usize, const N: usize>(
    shapes: [[usize; D]; N],
    op: impl Fn([Tensor<D>; N]) -> Tensor<D> + Sync,
) {
    let allocated_once = |frozen: Option<usize>| {
        let inputs =
            std::array::from_fn(|index| noise(shapes[index], index).set_require_grad(Some(index) != frozen));
        usage(|| op(inputs).sum().backward()).allocated
    };
    // burn's table of graphs is shared with other tests, and whichever thread fills it pays for its growth.
    let allocated = |frozen| (0..5).map(|_| allocated_once(frozen)).min().unwrap();
    for (index, shape) in shapes.iter().enumerate() {
        let saved = allocated(None) - allocated(Some(index));
        assert!(saved >= bytes(shape), "input {index} of {shapes:?}: {saved} bytes");
    }
}

#[test]
fn a_frozen_input_gets_no_gradient_buffer() {
    check_freezing([[300, 200], [200, 250]], |[x, weight]| ops::linear(x, weight, None));
    check_freezing([[300, 200], [250, 200]], |[x, table]| {
        let (weight, targets) = (Weight::from(table).transposed(), Tensor::zeros([300], &device()));
        ops::linear_cross_entropy(x, weight, None, targets, CrossEntropy::default()).mean.unsqueeze()
    });
    check_freezing([[2, 60, 4, 64]; 3], |[query, key, value]| {
        ops::attention(query, key, value, Attention::default())
    });
    check_freezing([[2, 64, 12, 12], [32, 64, 3, 3]], |[x, weight]| {
        ops::conv2d(x, weight, None, ConvOptions::new([1; 2], [1; 2], [1; 2], 1))
    });
    let vector = || noise([20_000], 0).require_grad();
    check_freezing([[4, 20_000], [1, 20_000]], |[x, weight]| {
        ops::layer_norm(x, weight.flatten(0, 1), Some(vector()), 1e-5)
    });
}

#[test]
fn cross_entropy_never_holds_the_logits_whole() {
    let (x, weight) = (noise([512, 4], 0).require_grad(), noise([4, 30_000], 0).require_grad());
    let targets = Tensor::zeros([512], &device());
    let found = usage(|| {
        ops::linear_cross_entropy(x, weight, None, targets, CrossEntropy::default()).mean.backward()
    });
    assert!(found.peak < bytes(&[512, 30_000]) / 3, "{found:?}");
}

#[test]
fn neither_an_adapter_nor_a_transposition_copies_the_weight() {
    let factors = [[512, 2], [2, 512]].map(|shape| noise(shape, 0).require_grad());
    let weight = Weight::from(&adapted(noise([512, 512], 0), Some(factors), 1.0));
    for weight in [weight.clone(), weight.transposed()] {
        let found = usage(|| ops::linear(noise([3, 512], 0), weight, None).sum().backward());
        assert!(found.allocated < bytes(&[512, 512]) / 2, "{found:?}");
    }
}

#[test]
fn a_quantized_weight_is_kept_quantized() {
    for (device, dtype) in [(device(), DType::F32), (device(), DType::BF16), (portable_device(), DType::F32)]
    {
        let weight = quantize(Tensor::from_data(noise([512, 512], 0).into_data(), &device));
        let x = Tensor::<2>::ones([3, 512], (&device, dtype)).require_grad();
        let product = |_| ops::linear(x.clone(), weight.clone(), None);
        // The difference leaves out the scratch buffer that Flex keeps for each thread.
        let [once, twice] = [1, 2].map(|count| usage(|| Vec::from_iter((0..count).map(product))).held);
        assert!(twice - once < bytes(&[512, 512]) / 8, "{dtype:?}: {once}, then {twice}");
    }
}

#[test]
fn a_scaled_loss_has_one_gradient_buffer() {
    let (x, weight) = (noise([8, 256], 0), noise([256, 8000], 0).require_grad());
    let (targets, options) = (Tensor::zeros([8], &device()), CrossEntropy::default());
    let found =
        usage(|| (ops::linear_cross_entropy(x, weight, None, targets, options).mean * 0.5).backward());
    assert!(found.peak < bytes(&[256, 8000]) * 3 / 2, "{found:?}");
}

#[test]
fn attention_needs_memory_in_proportion_to_the_length() {
    let peak = |length: usize| {
        let _turn = generator();
        let [query, key, value] = [0, 1, 2].map(|salt| noise([1, length, 2, 16], salt).require_grad());
        usage(|| {
            ops::attention(query, key, value, Attention::default().causal().dropout(0.1)).sum().backward()
        })
        .peak
    };
    let (short, long) = (peak(128), peak(1280));
    assert!(long < 11 * short && long < bytes(&[1280, 1280]) / 2, "{short}, then {long}");
}

#[test]
fn a_tied_table_has_one_gradient_buffer() {
    let (table, tokens) = (noise([4000, 256], 0).require_grad(), Tensor::zeros([1, 3], &device()));
    let found = usage(|| {
        let x = ops::embedding(table.clone(), tokens, None);
        ops::linear(x, Weight::from(table).transposed(), None).sum().backward()
    });
    assert!(found.peak < bytes(&[4000, 256]) * 7 / 4, "{found:?}");
}

#[test]
fn a_lookup_that_has_no_backward_pass_is_freed() {
    let abandon = |count: usize| {
        let found = usage(|| {
            for _ in 0..count {
                let table = Tensor::<2>::ones([4000, 64], &device()).require_grad();
                drop(ops::embedding(table, Tensor::zeros([1, 3], &device()), None));
                noise([1], 0).require_grad().sum().backward();
            }
        });
        found.held
    };
    assert!(abandon(12) < 4 * bytes(&[4000, 64]));
}
