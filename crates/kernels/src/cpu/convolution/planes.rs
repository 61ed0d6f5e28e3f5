//! The layout in which a convolution reads an image without unfolding it (im2col).
//!
//! An image is padded, and with a stride split into one plane for each phase. If the output's rows are then taken
//! to be as long as a plane's, what one tap of the kernel sees over the whole output is one contiguous run.

use crate::cpu::windows::Axis;
use crate::scratch::Scratch;

/// The layout of an image once it is padded and split.
pub(super) struct Planes {
    channels: usize,
    down: Axis,
    pub(super) across: Axis,
    height: usize,
    pub(super) width: usize,
    pub(super) elements: usize,
    /// Where each tap's run begins, in the weight's order.
    pub(super) taps: Vec<usize>,
    pub(super) run: usize,
}

impl Planes {
    pub(super) fn new(channels: usize, down: Axis, across: Axis) -> Self {
        let [height, width] =
            [down, across].map(|axis| axis.output + (axis.taps - 1) * axis.dilation / axis.stride);
        let elements = channels * down.stride * across.stride * height * width;
        let run = (down.output - 1) * width + across.output;
        let mut planes = Self { channels, down, across, height, width, elements, taps: Vec::new(), run };
        for (row, column) in (0..down.taps).flat_map(|row| (0..across.taps).map(move |column| (row, column)))
        {
            for channel in 0..channels {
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

    pub(super) fn split(&self, image: &[f32]) -> Scratch {
        let mut split = Scratch::zeros(self.elements);
        self.runs(|from, to, length| match (&mut split[to..][..length], self.across.stride) {
            (run, 1) => run.copy_from_slice(&image[from..][..length]),
            (run, stride) => {
                run.iter_mut().zip(image[from..].iter().step_by(stride)).for_each(|(to, from)| *to = *from)
            }
        });
        split
    }

    pub(super) fn join(&self, split: &[f32], image: &mut [f32]) {
        self.runs(|to, from, length| match (&split[from..][..length], self.across.stride) {
            (run, 1) => image[to..][..length].copy_from_slice(run),
            (run, stride) => {
                image[to..].iter_mut().step_by(stride).zip(run).for_each(|(to, from)| *to = *from)
            }
        });
    }
}
