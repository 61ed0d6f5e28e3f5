//! Convolution over images, as a matrix product that unfolds nothing.
//!
//! An image is padded, and with a stride split into one plane for each phase. If the output's rows are then taken
//! to be as long as a plane's, what one tap of the kernel sees over the whole output is one contiguous run. Those
//! runs are the rows of the matrix. The few surplus columns are dropped from the result, and get no gradient.

use burn::nn::conv::Conv2d;
use burn::tensor::Tensor;

use super::windows::{Axis, axes};
use crate::fresh::Fresh;
use crate::graph::{Input, Values, record};
use crate::matrix::{Matrix, Packed, Target, product};
use crate::vector::{self, vectorized};
use crate::{Tuned, threads};

/// Each task sums a gradient for the whole weight. The count is fixed, so that threads do not change the sum.
const MOST_BACKWARD_TASKS: usize = 16;

/// Groups are burn's.
impl Tuned<Tensor<4>> for Conv2d {
    type Output = Tensor<4>;

    fn tuned(&self, input: Tensor<4>) -> Tensor<4> {
        try_tuned(self, &input).unwrap_or_else(|| self.forward(input))
    }
}

fn try_tuned(layer: &Conv2d, x: &Tensor<4>) -> Option<Tensor<4>> {
    let ([images, channels, height, width], [filters, from, rows, columns]) = (x.dims(), layer.weight.dims());
    let x = Input::new(x).filter(|_| layer.groups == 1 && channels == from)?;
    let inputs = [x, Input::new(&layer.weight.val())?, Input::bias(layer.bias.as_ref(), filters)?];
    let [down, across] =
        axes([height, width], [rows, columns], layer.stride, layer.dilation, &layer.padding)?;
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let [wants_x, wants_weight, _] = inputs.each_ref().map(|input| input.wants_gradient);
    let convolution = Convolution { planes: Planes::new(channels, down, across), filters, x, weight };
    let output = (convolution.forward(&bias), [images, filters, down.output, across.output]);
    Some(record(inputs, output, move |gradient| convolution.backward(&gradient, wants_x, wants_weight)))
}

struct Convolution {
    planes: Planes,
    filters: usize,
    x: Values,
    weight: Values,
}

impl Convolution {
    /// The elements of one image, and of its output.
    fn sizes(&self) -> [usize; 2] {
        let Planes { channels, down, across, .. } = self.planes;
        [channels * down.input * across.input, self.filters * down.output * across.output]
    }

    fn forward(&self, bias: &[f32]) -> Vec<f32> {
        let (Self { planes, filters, .. }, [from, to]) = (self, self.sizes());
        let (weight, columns) = (Matrix::new(&self.weight, planes.taps.len()), planes.across.output);
        let mut output = Fresh::new(self.x.len() / from * to);
        threads::map(output.parts(to).zip(self.x.chunks(from)), |_, (output, image)| {
            let wide = product(weight, planes.seen(&planes.split(image)), &[]);
            let maps = output.zeroed().chunks_mut(to / filters).zip(wide.chunks(planes.run));
            for ((map, wide), bias) in maps.zip(bias) {
                for (row, wide) in map.chunks_mut(columns).zip(wide.chunks(planes.width)) {
                    row.iter_mut().zip(wide).for_each(|(output, sum)| *output = sum + bias);
                }
            }
        });
        output.into_vec()
    }

    fn backward(&self, gradient: &[f32], wants_x: bool, wants_weight: bool) -> [Option<Values>; 3] {
        let (Self { planes, filters, .. }, [from, to]) = (self, self.sizes());
        let (taps, columns) = (planes.taps.len(), planes.across.output);
        let weight = wants_x.then(|| transpose(&self.weight, taps));
        let images = (self.x.len() / from).div_ceil(MOST_BACKWARD_TASKS);
        let mut for_x = Fresh::new(self.x.len());
        let tasks =
            for_x.parts(images * from).zip(self.x.chunks(images * from)).zip(gradient.chunks(images * to));
        let mut sums = vector::total(threads::map(tasks, |_, ((for_x, x), gradient)| {
            let (mut sums, mut wide) = (vec![0.0; (taps + 1) * filters], vec![0.0; filters * planes.run]);
            let (for_weight, for_bias) = sums.split_at_mut(taps * filters);
            for ((for_x, image), gradient) in
                for_x.zeroed().chunks_mut(from).zip(x.chunks(from)).zip(gradient.chunks(to))
            {
                let maps = gradient.chunks(to / filters).zip(wide.chunks_mut(planes.run));
                for ((map, wide), for_bias) in maps.zip(&mut *for_bias) {
                    *for_bias += vectorized(
                        #[inline(always)]
                        || vector::sum(map),
                    );
                    for (row, wide) in map.chunks(columns).zip(wide.chunks_mut(planes.width)) {
                        wide[..columns].copy_from_slice(row);
                    }
                }
                let wide = Matrix::new(&wide, planes.run);
                if wants_weight {
                    let target = Target::new(for_weight, *filters);
                    Packed::new(wide.transposed()).add_product(planes.seen(&planes.split(image)), target);
                }
                if let Some(weight) = &weight {
                    let mut split = vec![0.0; planes.elements];
                    let target = Target::with_rows_at(&mut split, &planes.taps, planes.run);
                    Packed::new(wide).add_product(Matrix::new(weight, *filters), target);
                    planes.join(&split, for_x);
                }
            }
            sums
        }));
        let for_bias = sums.split_off(taps * filters);
        [for_x.into_vec(), transpose(&sums, *filters), for_bias].map(|gradient| Some(gradient.into()))
    }
}

fn transpose(rows: &[f32], width: usize) -> Vec<f32> {
    let mut columns = Vec::with_capacity(rows.len());
    (0..width).for_each(|column| columns.extend(rows[column..].iter().step_by(width)));
    columns
}

/// The layout of an image once it is padded and split.
struct Planes {
    channels: usize,
    down: Axis,
    across: Axis,
    height: usize,
    width: usize,
    elements: usize,
    /// Where each tap's run begins, in the weight's order.
    taps: Vec<usize>,
    run: usize,
}

impl Planes {
    fn new(channels: usize, down: Axis, across: Axis) -> Self {
        let [height, width] =
            [down, across].map(|axis| axis.output + (axis.taps - 1) * axis.dilation / axis.stride);
        let elements = channels * down.stride * across.stride * height * width;
        let run = (down.output - 1) * width + across.output;
        let mut planes = Self { channels, down, across, height, width, elements, taps: Vec::new(), run };
        for channel in 0..channels {
            for (row, column) in
                (0..down.taps).flat_map(|row| (0..across.taps).map(move |column| (row, column)))
            {
                planes.taps.push(planes.place(channel, row * down.dilation, column * across.dilation));
            }
        }
        planes
    }

    /// Where the element at these coordinates of the padded image goes.
    fn place(&self, channel: usize, y: usize, x: usize) -> usize {
        let [down, across] = [self.down.stride, self.across.stride];
        let plane = (channel * down + y % down) * across + x % across;
        (plane * self.height + y / down) * self.width + x / across
    }

    /// Visits the elements that any window sees, a run at a time: its place in the image, its place in the planes,
    /// and its length. In the image, a run's elements are a stride apart.
    fn runs(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let (down, across) = (self.down, self.across);
        let [image, split] = [down.input * across.input, self.elements / self.channels];
        for y in (0..down.input).take_while(|y| (y + down.before) / down.stride < self.height) {
            for x in 0..across.stride.min(across.input) {
                let room = self.width.saturating_sub((x + across.before) / across.stride);
                let length = (across.input - x).div_ceil(across.stride).min(room);
                let place = self.place(0, y + down.before, x + across.before);
                for channel in (0..self.channels).filter(|_| length > 0) {
                    visit(channel * image + y * across.input + x, channel * split + place, length);
                }
            }
        }
    }

    fn split(&self, image: &[f32]) -> Vec<f32> {
        let mut split = vec![0.0; self.elements];
        self.runs(|from, to, length| match (&mut split[to..][..length], self.across.stride) {
            (run, 1) => run.copy_from_slice(&image[from..][..length]),
            (run, stride) => {
                run.iter_mut().zip(image[from..].iter().step_by(stride)).for_each(|(to, from)| *to = *from)
            }
        });
        split
    }

    fn join(&self, split: &[f32], image: &mut [f32]) {
        self.runs(|to, from, length| match (&split[from..][..length], self.across.stride) {
            (run, 1) => image[to..][..length].copy_from_slice(run),
            (run, stride) => {
                image[to..].iter_mut().step_by(stride).zip(run).for_each(|(to, from)| *to = *from)
            }
        });
    }

    /// A row for each tap.
    fn seen<'a>(&'a self, split: &'a [f32]) -> Matrix<'a> {
        Matrix::with_rows_at(split, &self.taps, self.run)
    }
}
