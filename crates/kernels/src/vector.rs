//! Arithmetic on rows, written so that the compiler can vectorize it.
//!
//! Everything is inlined, because a function gets the processor's instructions only inside [`vectorized`].

/// Sums run in this many lanes on every processor, so all give the same bits.
const LANES: usize = 16;

/// Runs `work` with the widest vector instructions that the processor has. Mark it `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

#[inline(always)]
fn fold(
    [left, right]: [&[f32]; 2],
    start: f32,
    take: impl Fn(f32, f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] = take(lanes[lane], left[lane], right[lane]);
        }
    }
    // Without `black_box`, the compiler would vectorize the loop above to suit the merge below.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = merge(lanes[lane], lanes[lane + half]);
        }
    }
    let mut total = lanes[0];
    for (&left, &right) in left_rest.iter().zip(right_rest) {
        total = take(total, left, right);
    }
    total
}

#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    fold([values; 2], 0.0, |sum, value, _| sum + value, |left, right| left + right)
}

/// The sum of the products.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    fold([left, right], 0.0, |sum, left, right| sum + left * right, |left, right| left + right)
}

#[inline(always)]
fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if best > value { best } else { value };
    fold([values; 2], f32::NEG_INFINITY, |best, value, _| larger(best, value), larger)
}

#[inline(always)]
pub(crate) fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

#[inline(always)]
pub(crate) fn multiply(products: &mut [f32], factors: &[f32]) {
    for (product, factor) in products.iter_mut().zip(factors) {
        *product *= factor;
    }
}

#[inline(always)]
pub(crate) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// The element-wise sum of lists that are equally long, in their order.
pub(crate) fn total(lists: Vec<Vec<f32>>) -> Vec<f32> {
    let sum = lists.into_iter().reduce(|mut sums, list| {
        add(&mut sums, &list);
        sums
    });
    sum.unwrap_or_default()
}

/// The [`total`] of the tasks' shares of a gradient, if it is wanted.
pub(crate) fn optional_total(lists: Vec<Option<Vec<f32>>>) -> Option<Vec<f32>> {
    lists.into_iter().collect::<Option<_>>().map(total)
}

/// Replaces `row` by its softmax times `factor`, and returns the logarithm of the sum of its exponentials.
#[inline(always)]
pub(crate) fn softmax(row: &mut [f32], factor: f32) -> f32 {
    let largest = max(row);
    for value in row.iter_mut() {
        *value = exp(*value - largest);
    }
    let total = sum(row);
    scale(row, factor / total);
    largest + total.ln()
}

/// For `x` up to 0. A result that is negligible next to 1 becomes 0, since subnormal numbers are slow.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding it leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// What ln 2 loses in becoming an f32.
    const LN_2_REST: f32 = (std::f64::consts::LN_2 - std::f32::consts::LN_2 as f64) as f32;
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2_REST, twos.mul_add(-std::f32::consts::LN_2, x));
    let series = polynomial(rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1_f32.to_bits()));
    if x < -60.0 { 0.0 } else { series * power }
}

/// The highest power's coefficient comes first.
#[inline(always)]
pub(crate) fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, coefficient);
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_a_few_units_of_the_last_place() {
        for x in (0..60_000).map(|step| step as f32 * -1e-3) {
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 3e-7, "{x}: {error}");
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
