//! Chooses the instructions that multiply: `vdpbf16ps` for bf16 where it is faster, or else its widest f32 ones.
#![allow(unsafe_code)]

use std::hint::black_box;

use burn::tensor::DType;
use pulp::{Arch, Simd, WithSimd};

use super::band::{Band, HEIGHT};

/// The innermost loops for one set of instructions.
#[derive(Clone, Copy)]
pub(crate) struct Microkernel {
    /// The columns of a tile: 8, 16 or 32.
    pub(super) width: usize,
    /// Whether it multiplies pairs of bf16, and not f32. The sums are f32 either way.
    pub(super) is_paired: bool,
    pub(super) run: unsafe fn(Work),
}

#[derive(Clone, Copy)]
pub(super) enum Work<'a> {
    Band(&'a Band),
    /// So many steps of a tile, with no memory read.
    Registers(usize),
}

impl Microkernel {
    /// The fastest that this processor has for a computation in `dtype`.
    pub(crate) fn new(dtype: DType) -> Self {
        struct Width;
        impl WithSimd for Width {
            type Output = usize;

            fn with_simd<S: Simd>(self, _: S) -> usize {
                2 * S::F32_LANES.max(4)
            }
        }
        let in_f32 = || Self { width: Arch::new().dispatch(Width), is_paired: false, run: run_in_f32 };
        (dtype == DType::BF16).then(paired).flatten().unwrap_or_else(in_f32)
    }

    pub(crate) fn is_paired(self) -> bool {
        self.is_paired
    }

    pub(super) fn multiply_registers(self, steps: usize) {
        // SAFETY: this work has no addresses, and a microkernel exists only if the processor has its instructions.
        unsafe { (self.run)(Work::Registers(steps)) };
    }
}

impl Work<'_> {
    /// # Safety
    /// That of [`Band::multiply`].
    #[inline(always)]
    pub(super) unsafe fn run<S: Simd>(
        self,
        simd: S,
        multiply_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
    ) {
        match self {
            // SAFETY: the caller's promise.
            Self::Band(band) => unsafe { band.multiply(simd, multiply_add) },
            Self::Registers(steps) => {
                let (factor, mut sums) =
                    black_box((simd.splat_f32s(0.5), [simd.splat_f32s(0.0); 2 * HEIGHT]));
                for _ in 0..steps {
                    for sum in &mut sums {
                        *sum = multiply_add(factor, factor, *sum);
                    }
                }
                black_box(sums);
            }
        }
    }
}

unsafe fn run_in_f32(work: Work) {
    struct InF32<'a>(Work<'a>);
    impl WithSimd for InF32<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            if S::F32_LANES == 1 {
                return self.with_simd(pulp::Scalar128b);
            }
            // SAFETY: the promise of `run_in_f32`'s caller.
            unsafe {
                self.0.run(
                    simd,
                    #[inline(always)]
                    |left, right, sum| simd.mul_add_e_f32s(left, right, sum),
                )
            }
        }
    }
    Arch::new().dispatch(InF32(work));
}

#[cfg(target_arch = "x86_64")]
fn paired() -> Option<Microkernel> {
    use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};

    use bytemuck::cast;
    use pulp::f32x16;
    use pulp::x86::V4;

    #[target_feature(enable = "avx512bf16,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,fma,lzcnt,popcnt")]
    unsafe fn run(work: Work) {
        // SAFETY: both are 64 bytes, of which any are valid.
        let pairs = |words| unsafe { std::mem::transmute::<f32x16, __m512bh>(words) };
        let multiply_add = |left, right, sum| cast(_mm512_dpbf16_ps(cast(sum), pairs(left), pairs(right)));
        // SAFETY: the caller's promise, and the check below.
        unsafe { work.run(V4::new_unchecked(), multiply_add) }
    }
    // Only AMD's processors have SSE4a. On Intel's, this instruction has about half the speed of the f32 ones.
    let is_available =
        V4::is_available() && is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
    is_available.then_some(Microkernel { width: 32, is_paired: true, run })
}

#[cfg(not(target_arch = "x86_64"))]
fn paired() -> Option<Microkernel> {
    None
}
