//! Transposition, eight lines at a time.

use pulp::Arch;

use crate::vector::vectorized;

pub(super) const LINES: usize = 8;
pub(super) type Strip = [f32; LINES];

/// Transposes a matrix whose rows are `width` long.
pub(crate) fn transpose(rows: &[f32], width: usize, columns: &mut [f32]) {
    let (height, arch) = (rows.len() / width, Arch::new());
    if height == 1 || width == 1 {
        return columns.copy_from_slice(rows);
    }
    vectorized(
        #[inline(always)]
        || {
            for top in (0..height).step_by(LINES) {
                let (count, mut lines) = (LINES.min(height - top), [&[][..]; LINES]);
                for (index, line) in lines.iter_mut().enumerate() {
                    *line = &rows[(top + index.min(count - 1)) * width..][..width];
                }
                for_each_column(
                    arch,
                    lines,
                    #[inline(always)]
                    |column, strip| match count {
                        LINES => columns[column * height + top..][..LINES].copy_from_slice(&strip),
                        _ => columns[column * height + top..][..count].copy_from_slice(&strip[..count]),
                    },
                );
            }
        },
    );
}

/// Gives `take` each column of lines that are equally long, with its index.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "each index goes through all the lines")]
pub(super) fn for_each_column(arch: Arch, lines: [&[f32]; LINES], mut take: impl FnMut(usize, Strip)) {
    let length = lines[0].len();
    let mut strips: [&[Strip]; LINES] = [&[]; LINES];
    for line in 0..LINES {
        strips[line] = &lines[line].as_chunks().0[..length / LINES];
    }
    for index in 0..length / LINES {
        let mut square = [[0.0; LINES]; LINES];
        for line in 0..LINES {
            square[line] = strips[line][index];
        }
        let square = transpose_square(arch, square);
        for (column, strip) in square.into_iter().enumerate() {
            take(index * LINES + column, strip);
        }
    }
    for column in length / LINES * LINES..length {
        let mut strip = [0.0; LINES];
        for line in 0..LINES {
            strip[line] = lines[line][column];
        }
        take(column, strip);
    }
}

#[inline(always)]
fn transpose_square(arch: Arch, square: [Strip; LINES]) -> [Strip; LINES] {
    match arch {
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) => with_avx(simd.avx, square),
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => with_avx(simd.avx, square),
        _ => std::array::from_fn(|column| square.map(|row| row[column])),
    }
}

/// The compiler does not find these 24 shuffles, and moves the 64 elements one by one.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn with_avx(avx: pulp::core_arch::x86::Avx, square: [Strip; LINES]) -> [Strip; LINES] {
    let rows: [std::arch::x86_64::__m256; LINES] = bytemuck::cast(square);
    let (mut halves, mut columns) = (rows, rows);
    for row in 0..4 {
        halves[row] = avx._mm256_permute2f128_ps::<0x20>(rows[row], rows[row + 4]);
        halves[row + 4] = avx._mm256_permute2f128_ps::<0x31>(rows[row], rows[row + 4]);
    }
    for first in [0, 4] {
        let [a, b, c, d] = [halves[first], halves[first + 1], halves[first + 2], halves[first + 3]];
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        let (next_low, next_high) = (avx._mm256_unpacklo_ps(c, d), avx._mm256_unpackhi_ps(c, d));
        columns[first] = avx._mm256_shuffle_ps::<0x44>(low, next_low);
        columns[first + 1] = avx._mm256_shuffle_ps::<0xee>(low, next_low);
        columns[first + 2] = avx._mm256_shuffle_ps::<0x44>(high, next_high);
        columns[first + 3] = avx._mm256_shuffle_ps::<0xee>(high, next_high);
    }
    bytemuck::cast(columns)
}
