//! A linear map with its loss. burn multiplies a block of rows at a time, and a cube turns each row's logits into its
//! loss or, in place, into their gradient.

use std::ops::Range;

use burn::tensor::{BoolDType, DType, FloatDType, Slice};
use burn_backend::ops::{FloatTensorOps, IntTensorOps};
use burn_cubecl::CubeBackend as Burn;
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{CrossEntropy, Operands, operands};

use crate::launch::{Gpu, UNITS, buffer, cube_max, cube_sum, cubes, dense, element, units};

/// With 50,000 classes that is 1,280 rows, which keep a large GPU's products efficient.
const MOST_LOGITS: usize = 1 << 26;
/// A block's rows start at an aligned address, and so need no copy.
const ROWS_ALIGNMENT: usize = 256;

#[derive(CubeType, CubeLaunch)]
struct Block {
    first_row: usize,
    rows: usize,
    classes: usize,
    /// burn may leave a gap after each row of the logits.
    pitch: usize,
    smoothing: f32,
    ignore_index: InputScalar,
    #[cube(comptime)]
    ignores: bool,
    #[cube(comptime)]
    has_bias: bool,
}

struct Problem<'a> {
    gpu: &'a Gpu,
    settings: CrossEntropy,
    x: CubeTensor,
    /// `[inputs, classes]`.
    weight: CubeTensor,
    bias: Option<CubeTensor>,
    targets: CubeTensor,
}

impl<'a> Problem<'a> {
    fn new(
        gpu: &'a Gpu,
        settings: CrossEntropy,
        [x, weight, targets]: [CubeTensor; 3],
        bias: Option<CubeTensor>,
    ) -> Self {
        let weight = if settings.is_transposed { Burn::float_transpose(weight) } else { weight };
        Self { gpu, settings, x, weight, bias: bias.map(dense), targets: dense(targets) }
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, classes) = (self.x.meta.shape()[0], self.weight.meta.shape()[1]);
        // The quarter is headroom, for a device that has small buffers and little memory.
        let most = (MOST_LOGITS.min(self.gpu.longest_buffer() / 4) / classes).max(1);
        let step = if most > ROWS_ALIGNMENT { most - most % ROWS_ALIGNMENT } else { most };
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    fn rows(&self, rows: &Range<usize>) -> CubeTensor {
        Burn::float_slice(self.x.clone(), &[Slice::from(rows.clone()), Slice::full()])
    }

    /// The logits without the bias, and their description.
    fn logits(&self, rows: &Range<usize>) -> (CubeTensor, BlockLaunch) {
        let logits = Burn::float_matmul(self.rows(rows), self.weight.clone());
        let ignore_index = InputScalar::new(self.settings.ignore_index.unwrap_or(0), element(&self.targets));
        let block = BlockLaunch::new(
            rows.start,
            rows.len(),
            logits.meta.shape()[1],
            logits.meta.strides()[0],
            self.settings.label_smoothing as f32,
            ignore_index,
            self.settings.ignore_index.is_some(),
            self.bias.is_some(),
        );
        (logits, block)
    }
}

/// All of a tensor's memory, with any gaps.
fn pitched(tensor: &CubeTensor) -> BufferArg {
    let length = tensor.handle.size_in_used() as usize / tensor.dtype.size();
    let CubeTensor { client, handle, device, dtype, .. } = tensor.clone();
    CubeTensor::new_contiguous(client, device, [length].into(), handle, dtype).into_buffer_arg()
}

pub(crate) fn forward(
    gpu: &Gpu,
    settings: CrossEntropy,
    inputs: Operands<CubeTensor>,
) -> Operands<CubeTensor> {
    operands!([Some(x), Some(weight), bias, Some(targets)] = inputs);
    let (count, problem) = (x.meta.shape()[0], Problem::new(gpu, settings, [x, weight, targets], bias));
    let losses = gpu.empty([2 * count], DType::F32);
    for rows in problem.blocks() {
        let (logits, block) = problem.logits(&rows);
        row_losses::launch(
            &gpu.client,
            cubes(rows.len()),
            units(),
            pitched(&logits),
            gpu.optional(problem.bias.as_ref()),
            buffer(&problem.targets),
            buffer(&losses),
            block,
            // A shader cannot spell it.
            f32::NAN,
            [&logits, &problem.targets].map(element),
        );
    }
    let [mean, counted] = [(); 2].map(|()| gpu.empty([1], DType::F32));
    mean_loss::launch(
        &gpu.client,
        cubes(1),
        units(),
        buffer(&losses),
        buffer(&mean),
        buffer(&counted),
        count,
    );
    vec![Some(mean), Some(counted)]
}

pub(crate) fn backward(
    gpu: &Gpu,
    settings: CrossEntropy,
    inputs: Operands<CubeTensor>,
    wanted: &[bool],
) -> Operands<CubeTensor> {
    operands!([Some(gradient), Some(x), Some(weight), bias, Some(targets), _, Some(counted)] = inputs);
    let (dtype, mut problem) = (x.dtype, Problem::new(gpu, settings, [x, weight, targets], bias));
    if let Some(index) = settings.ignore_index.filter(|_| wanted[1]) {
        // A NaN in an ignored row would otherwise reach the weight's gradient.
        let targets = reshape(problem.targets.clone(), [problem.x.meta.shape()[0], 1].into());
        let is_ignored = Burn::int_equal_elem(targets, index.into(), BoolDType::U32);
        problem.x = Burn::float_mask_fill(problem.x, is_ignored, 0.0.into());
    }
    let (mut of_x, mut of_weight, mut of_bias) = (Vec::new(), None, None);
    for rows in problem.blocks() {
        let (logits, block) = problem.logits(&rows);
        logits_to_gradients::launch(
            &gpu.client,
            cubes(rows.len()),
            units(),
            pitched(&logits),
            gpu.optional(problem.bias.as_ref()),
            buffer(&problem.targets),
            buffer(&gradient),
            buffer(&counted),
            block,
            [&logits, &problem.targets].map(element),
        );
        if wanted[0] {
            of_x.push(Burn::float_matmul(logits.clone(), Burn::float_transpose(problem.weight.clone())));
        }
        if wanted[1] {
            let (x, logits) = (problem.rows(&rows), logits.clone());
            let (left, right) = if settings.is_transposed { (logits, x) } else { (x, logits) };
            add(&mut of_weight, Burn::float_matmul(Burn::float_transpose(left), right));
        }
        if wanted[2] {
            let classes = logits.meta.shape()[1];
            add(&mut of_bias, reshape(Burn::float_sum_dim(logits, 0), [classes].into()));
        }
    }
    let of_x = if of_x.len() > 1 { Some(Burn::float_cat(of_x, 0)) } else { of_x.pop() };
    let narrow = |sum: Option<CubeTensor>| sum.map(|sum| Burn::float_cast(sum, dtype.into()));
    vec![of_x, narrow(of_weight), narrow(of_bias)]
}

/// Blocks are added in f32.
fn add(sum: &mut Option<CubeTensor>, term: CubeTensor) {
    let widen = |tensor| Burn::float_cast(tensor, FloatDType::F32);
    *sum = Some(sum.take().into_iter().fold(term, |term, sum| Burn::float_add(widen(sum), widen(term))));
}

#[cube]
fn logit<E: Float>(logits: &[E], bias: &[E], block: &Block, class: usize) -> f32 {
    let product = f32::cast_from(logits[CUBE_POS * block.pitch + class]);
    if block.has_bias { product + f32::cast_from(bias[class]) } else { product }
}

/// The largest logit of the cube's row, and the sum of the exponentials of the logits less that.
#[cube]
fn softmax_terms<E: Float>(logits: &[E], bias: &[E], block: &Block) -> (f32, f32) {
    let mut largest = f32::min_value();
    let mut sum = 0.0f32;
    for class in range_stepped(UNIT_POS as usize, block.classes, UNITS) {
        let logit = logit::<E>(logits, bias, block, class);
        let larger = largest.max(logit);
        sum = sum * (largest - larger).exp() + (logit - larger).exp();
        largest = larger;
    }
    let largest_of_all = cube_max(largest);
    (largest_of_all, cube_sum(sum * (largest - largest_of_all).exp()))
}

#[cube]
fn is_ignored<T: Int>(target: T, block: &Block) -> bool {
    if block.ignores { target == block.ignore_index.get::<T>() } else { false.runtime() }
}

/// Gives each row its loss, and a 1 if it counts.
#[cube(launch)]
fn row_losses<E: Float, T: Int>(
    logits: &[E],
    bias: &[E],
    targets: &[T],
    losses: &mut [f32],
    block: &Block,
    nan: f32,
    #[define(E, T)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= block.rows {
        terminate!();
    }
    let (largest, sum) = softmax_terms::<E>(logits, bias, block);
    let mut total = 0.0f32;
    if block.smoothing > 0.0 {
        for class in range_stepped(UNIT_POS as usize, block.classes, UNITS) {
            total += logit::<E>(logits, bias, block, class) - largest;
        }
    }
    let mean = cube_sum(total) / f32::cast_from(block.classes);
    if UNIT_POS == 0 {
        let row = block.first_row + CUBE_POS;
        let target = targets[row];
        let mut loss = nan;
        let class = usize::cast_from(target);
        if class < block.classes && T::cast_from(class) == target {
            let own = logit::<E>(logits, bias, block, class) - largest;
            loss = sum.ln() - own * (1.0 - block.smoothing) - mean * block.smoothing;
        }
        let is_ignored = is_ignored::<T>(target, block);
        losses[2 * row] = select(is_ignored, 0.0, loss);
        losses[2 * row + 1] = select(is_ignored, 0.0, 1.0);
    }
}

#[cube(launch)]
fn mean_loss(losses: &[f32], mean: &mut [f32], counted: &mut [f32], rows: usize) {
    let mut sum = 0.0f32;
    let mut count = 0.0f32;
    for row in range_stepped(UNIT_POS as usize, rows, UNITS) {
        sum += losses[2 * row];
        count += losses[2 * row + 1];
    }
    let (sum, count) = (cube_sum(sum), cube_sum(count));
    if UNIT_POS == 0 {
        mean[0] = sum / count.max(1.0);
        counted[0] = count;
    }
}

#[cube(launch)]
fn logits_to_gradients<E: Float, T: Int>(
    logits: &mut [E],
    bias: &[E],
    targets: &[T],
    gradient: &[f32],
    counted: &[f32],
    block: &Block,
    #[define(E, T)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= block.rows {
        terminate!();
    }
    let (largest, sum) = softmax_terms::<E>(&*logits, bias, block);
    let (target, factor) = (targets[block.first_row + CUBE_POS], gradient[0] / counted[0].max(1.0));
    let (is_ignored, spread) =
        (is_ignored::<T>(target, block), block.smoothing / f32::cast_from(block.classes));
    for class in range_stepped(UNIT_POS as usize, block.classes, UNITS) {
        let probability = (logit::<E>(&*logits, bias, block, class) - largest).exp() / sum;
        let wanted = select(class == usize::cast_from(target), 1.0 - block.smoothing, 0.0) + spread;
        logits[CUBE_POS * block.pitch + class] =
            E::cast_from(select(is_ignored, 0.0, (probability - wanted) * factor));
    }
}
