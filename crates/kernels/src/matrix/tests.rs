//! Every microkernel's loops and packing, on portable stand-ins for its vectors, and on this processor's own.
#![allow(unsafe_code)]

use burn::tensor::{DType, bf16};
use pulp::{Scalar128b, Scalar256b, Scalar512b, Simd};

use super::microkernel::Work;
use super::{Matrix, Microkernel, Store, Target, product, transpose};
use crate::floats::{Floats, round, widen};
use crate::values::Values;

unsafe fn in_f32(simd: impl Simd, work: Work) {
    // SAFETY: the caller's promise.
    unsafe { work.run(simd, |left, right, sum| simd.mul_add_e_f32s(left, right, sum)) }
}

/// `vdpbf16ps` as Intel's manual defines it, but for subnormal numbers.
unsafe fn in_pairs(work: Work) {
    let multiply_add = |left, right, sum| {
        let ([left, right], mut sum): ([[[bf16; 2]; 16]; 2], [f32; 16]) =
            (bytemuck::cast([left, right]), bytemuck::cast(sum));
        for ((sum, left), right) in sum.iter_mut().zip(left).zip(right) {
            *sum += widen(left[1]) * widen(right[1]);
            *sum += widen(left[0]) * widen(right[0]);
        }
        bytemuck::cast(sum)
    };
    // SAFETY: the caller's promise.
    unsafe { work.run(Scalar512b, multiply_add) }
}

/// Small integers, whose sums are exact in any order, inside a border of NaN.
struct Factor {
    wide: Vec<f32>,
    narrow: Vec<bf16>,
    shape: [usize; 2],
    is_transposed: bool,
    border: usize,
}

impl Factor {
    fn element(row: usize, column: usize) -> f32 {
        ((row * 5 + column * column) % 7) as f32 - 3.0
    }

    fn new(shape: [usize; 2], is_transposed: bool, border: usize) -> Self {
        let [lines, length] = if is_transposed { [shape[1], shape[0]] } else { shape };
        let line = |line| {
            let element =
                move |at| if is_transposed { Self::element(at, line) } else { Self::element(line, at) };
            std::iter::repeat_n(f32::NAN, border).chain((0..length).map(element))
        };
        let wide = Vec::from_iter((0..lines).flat_map(line));
        Self { narrow: wide.iter().copied().map(round).collect(), wide, shape, is_transposed, border }
    }

    fn matrix(&self, is_narrow: bool) -> Matrix<'_> {
        let values = if is_narrow { Floats::Bf16(&self.narrow) } else { Floats::F32(&self.wide) };
        let stride = self.border + self.shape[usize::from(!self.is_transposed)];
        let lines = Matrix::new(values, stride).columns(self.border..stride);
        if self.is_transposed { lines.transposed() } else { lines }
    }
}

fn check(microkernel: Microkernel) {
    for ([height, depth, width], border) in
        [([1_usize, 1, 1], 0), ([7, 301, 33], 1), ([13, 1200, 5], 2), ([6, 250, 330], 0)]
    {
        let sum = |row, column, depth| {
            (0..depth).map(|k| Factor::element(row, k) * Factor::element(k, column)).sum::<f32>()
        };
        let product =
            |depth, width| Vec::from_iter((0..height * width).map(|at| sum(at / width, at % width, depth)));
        let (part, bias) =
            ([depth.div_ceil(2), width.div_ceil(2)], Vec::from_iter((0..width).map(|column| column as f32)));
        let (expected, expected_part) = (product(depth, width), product(part[0], part[1]));
        for variant in 0..16 {
            let (is_set, what) =
                (|bit: usize| variant >> bit & 1 == 1, format!("{height}×{depth}×{width}, {variant:04b}"));
            let (left, right) = (
                Factor::new([height, depth], is_set(0), border),
                Factor::new([depth, width], is_set(1), border),
            );
            let (left, right) = (left.matrix(is_set(2)), right.matrix(is_set(3)));

            let mut found = vec![f32::NAN; height * width];
            microkernel.multiply(left, right, Store::WithBias(&bias), Target::new(&mut found, width));
            microkernel.multiply(left, right, Store::Add, Target::new(&mut found, width));
            let twice = expected.iter().zip(bias.iter().cycle()).map(|(sum, bias)| 2.0 * sum + bias);
            assert!(twice.eq(found), "{what}");

            let mut found = vec![f32::NAN; height * part[1]];
            microkernel.pack(right).multiply(
                left.columns(0..part[0]),
                Store::Replace,
                Target::new(&mut found, part[1]),
            );
            assert!(found == expected_part, "{what}, with a part of a packed factor");
        }
    }
}

#[test]
fn the_product_is_right_for_the_vectors_of_every_processor() {
    // SAFETY: each is called only through `run`, whose caller makes the same promise.
    let loops: [unsafe fn(Work); 3] = unsafe {
        [|work| in_f32(Scalar128b, work), |work| in_f32(Scalar256b, work), |work| in_f32(Scalar512b, work)]
    };
    for (width, run) in [8, 16, 32].into_iter().zip(loops) {
        check(Microkernel { width, is_paired: false, run });
    }
    check(Microkernel { width: 32, is_paired: true, run: in_pairs });
}

#[test]
fn the_product_is_right_on_this_processor() {
    check(Microkernel::new(DType::F32));
    let for_bf16 = Microkernel::new(DType::BF16);
    if for_bf16.is_paired {
        check(for_bf16)
    } else {
        eprintln!("vdpbf16ps: skipped, since it needs AMD's Zen 4 or later")
    }
}

#[test]
fn a_product_that_is_too_small_to_pack_is_right() {
    let ([height, depth, width], bias) = ([3, 7, 5], [4.0, 3.0, 2.0, 1.0, 0.0]);
    let element = |row, column| {
        bias[column] + (0..depth).map(|k| Factor::element(row, k) * Factor::element(k, column)).sum::<f32>()
    };
    let expected = Vec::from_iter((0..height * width).map(|at| element(at / width, at % width)));
    for variant in 0..16 {
        let is_set = |bit: usize| variant >> bit & 1 == 1;
        let (left, right) =
            (Factor::new([height, depth], is_set(0), 1), Factor::new([depth, width], is_set(1), 2));
        let found = product(left.matrix(is_set(2)), right.matrix(is_set(3)), Some(&bias), DType::F32);
        assert_eq!(Values::from(found).to_vec(), expected, "{variant:04b}");
    }
}

#[test]
fn a_matrix_of_any_shape_is_transposed() {
    for [height, width] in [[1, 5], [5, 1], [8, 8], [9, 23], [17, 7]] {
        let (rows, mut columns) =
            (Vec::from_iter((0..height * width).map(|at| at as f32)), vec![0.0; height * width]);
        transpose(&rows, width, &mut columns);
        assert!((0..height * width).all(|at| columns[at] == rows[at % height * width + at / height]));
    }
}
