//! How the window of a convolution or a pooling slides over an image.

use burn::nn::PaddingConfig2d;

/// The sliding along one axis.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    /// The padding before the first element.
    pub(super) before: usize,
}

/// Down and across, unless no window fits.
pub(super) fn axes(
    input: [usize; 2],
    taps: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: &PaddingConfig2d,
) -> Option<[Axis; 2]> {
    let axis = |index: usize| {
        let [input, taps, stride, dilation] = [input, taps, stride, dilation].map(|pair| pair[index]);
        if [input, taps, stride, dilation].contains(&0) {
            return None;
        }
        let (before, after) = match *padding {
            PaddingConfig2d::Valid => (0, 0),
            PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)][index],
            // As burn has it, which takes no notice of dilation.
            PaddingConfig2d::Same => {
                let total = ((input.div_ceil(stride) - 1) * stride + taps).saturating_sub(input);
                (total / 2, total - total / 2)
            }
        };
        let output = (before + input + after).checked_sub((taps - 1) * dilation + 1)? / stride + 1;
        Some(Axis { input, output, taps, stride, dilation, before })
    };
    Some([axis(0)?, axis(1)?])
}
