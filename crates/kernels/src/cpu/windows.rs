//! How the window of a convolution or a pooling slides over an image.

use std::ops::Range;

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

impl Axis {
    /// For each window, the taps that are not in the padding, and the place that the first of them reads.
    fn spans(self) -> Vec<(Range<usize>, usize)> {
        let span = |window: usize| {
            let start = window * self.stride;
            let taps_before =
                |place: usize| place.saturating_sub(start).div_ceil(self.dilation).min(self.taps);
            let taps = taps_before(self.before)..taps_before(self.before + self.input);
            let first = (start + taps.start * self.dilation).saturating_sub(self.before);
            (taps, first)
        };
        (0..self.output).map(span).collect()
    }
}

/// The windows of a batch of images. Windows and pixels are both numbered row by row, image after image.
pub(super) struct Windows {
    pub(super) down: Axis,
    pub(super) across: Axis,
    spans: [Vec<(Range<usize>, usize)>; 2],
}

/// The taps of a window that are not in the padding.
pub(super) struct Window<'a> {
    windows: &'a Windows,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    first_pixel: usize,
}

impl Windows {
    pub(super) fn new([down, across]: [Axis; 2]) -> Self {
        Self { down, across, spans: [down.spans(), across.spans()] }
    }

    pub(super) fn taps(&self) -> usize {
        self.down.taps * self.across.taps
    }

    pub(super) fn pixels_in_image(&self) -> usize {
        self.down.input * self.across.input
    }

    pub(super) fn in_image(&self) -> usize {
        self.down.output * self.across.output
    }

    pub(super) fn all_see_a_pixel(&self) -> bool {
        self.spans.iter().flatten().all(|(taps, _)| !taps.is_empty())
    }

    /// Whole rows of pixels, among which are all that these windows read.
    pub(super) fn pixels_of(&self, windows: Range<usize>) -> Range<usize> {
        let Axis { input, output, taps, stride, dilation, before } = self.down;
        let row_start = |window: usize, below: usize| {
            let (image, row) = (window / self.in_image(), window / self.across.output % output);
            (image * input + (row * stride + below).saturating_sub(before).min(input)) * self.across.input
        };
        row_start(windows.start, 0)..row_start(windows.end - 1, (taps - 1) * dilation + 1)
    }

    #[inline(always)]
    pub(super) fn iter(&self, windows: Range<usize>) -> impl Iterator<Item = Window<'_>> {
        let (Self { down, across, spans }, first) = (self, windows.start);
        // Counted, since a division costs as much as a small window's work.
        let (mut image, mut y, mut x) =
            (first / self.in_image(), first / across.output % down.output, first % across.output);
        windows.map(
            #[inline(always)]
            move |_| {
                let ((rows, top), (columns, left)) = (spans[0][y].clone(), spans[1][x].clone());
                let first_pixel = (image * down.input + top) * across.input + left;
                x += 1;
                if x == across.output {
                    (x, y) = (0, y + 1);
                }
                if y == down.output {
                    (y, image) = (0, image + 1);
                }
                Window { windows: self, rows, columns, first_pixel }
            },
        )
    }
}

impl Window<'_> {
    #[inline(always)]
    pub(super) fn first_tap(&self) -> usize {
        self.rows.start * self.windows.across.taps + self.columns.start
    }

    /// Gives `visit` the index of each tap, and the pixel that it reads.
    #[inline(always)]
    pub(super) fn for_each_tap(&self, mut visit: impl FnMut(usize, usize)) {
        let dilation = self.windows.across.dilation;
        self.for_each_row(
            #[inline(always)]
            |tap, pixel| {
                for column in 0..self.columns.len() {
                    visit(tap + column, pixel + column * dilation);
                }
            },
        );
    }

    /// The same for the first tap of each row.
    #[inline(always)]
    pub(super) fn for_each_row(&self, mut visit: impl FnMut(usize, usize)) {
        let Windows { down, across, .. } = self.windows;
        if self.columns.is_empty() {
            return;
        }
        for (below, row) in self.rows.clone().enumerate() {
            visit(
                row * across.taps + self.columns.start,
                self.first_pixel + below * down.dilation * across.input,
            );
        }
    }
}
