//! How the window of a convolution or a pooling slides over an image.

/// The sliding along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    /// The padding before the first element.
    pub(super) before: usize,
}

/// The vertical and the horizontal axis, or `None` if no window fits.
pub(crate) fn axes(
    input: [usize; 2],
    taps: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: [(usize, usize); 2],
) -> Option<[Axis; 2]> {
    let axis = |index: usize| {
        let [input, taps, stride, dilation] = [input, taps, stride, dilation].map(|pair| pair[index]);
        if [input, taps, stride, dilation].contains(&0) {
            return None;
        }
        let (before, after) = padding[index];
        let output = (before + input + after).checked_sub((taps - 1) * dilation + 1)? / stride + 1;
        Some(Axis { input, output, taps, stride, dilation, before })
    };
    Some([axis(0)?, axis(1)?])
}
