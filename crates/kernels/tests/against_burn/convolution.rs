//! Convolution, by each of its methods.

use burn::prelude::*;
use burn::tensor::module;
use burn::tensor::ops::ConvOptions;
use fulmen_kernels::ops;
use proptest::prelude::*;

use crate::harness::{Case, Comparison, PLAIN, case, cases, channels_last};

#[derive(Clone, Copy, Debug)]
struct Convolution {
    /// The images, their height and their width.
    images: [usize; 3],
    /// The groups, and the channels and the filters of one.
    groups: [usize; 3],
    /// The kernel, the stride and the dilation.
    window: [[usize; 2]; 3],
    padding: [(usize, usize); 2],
    has_bias: bool,
    is_channels_last: bool,
}

const THREE_BY_THREE: [[usize; 2]; 3] = [[3, 3], [1, 1], [1, 1]];

fn check(convolution: Convolution, case: Case) {
    let Convolution { images: [images, height, width], groups: [groups, channels, filters], padding, .. } =
        convolution;
    let [kernel, stride, dilation] = convolution.window;
    let options = |groups| ConvOptions::new_with_padding(stride, padding, dilation, groups);
    Comparison {
        inputs: &|it| {
            let x = it.next([images, groups * channels, height, width]);
            (
                x,
                it.next([groups * filters, channels, kernel[0], kernel[1]]),
                convolution.has_bias.then(|| it.next([groups * filters])),
            )
        },
        op: &|(x, weight, bias)| {
            ops::conv2d(
                if convolution.is_channels_last { channels_last(x) } else { x },
                weight,
                bias,
                options(groups),
            )
        },
        reference: &|(x, weight, bias)| {
            let of_group = |group: usize| {
                let x = x.clone().narrow(1, group * channels, channels);
                module::conv2d(x, weight.clone().narrow(0, group * filters, filters), None, options(1))
            };
            let maps = Tensor::cat((0..groups).map(of_group).collect(), 1);
            bias.into_iter().fold(maps, |maps, bias| maps + bias.reshape([1, -1, 1, 1]))
        },
    }
    .check(case);
}

proptest! {
    #![proptest_config(cases(32))]

    #[test]
    fn any_window_and_groups(
        images in [1..20_usize, 7..12, 7..12],
        groups in prop_oneof![[1..4_usize, 1..12, 1..14], [2..12_usize, 1..2, 1..3], [16..21_usize, 1..2, 1..2]],
        window in ([1..5_usize, 1..5], [1..4_usize, 1..4], [1..3_usize, 1..3]).prop_map(<[_; 3]>::from),
        padding in [(0..3_usize, 0..3_usize), (0..3, 0..3)],
        [has_bias, is_channels_last] in any::<[bool; 2]>(),
        case in case(),
    ) {
        check(Convolution { images, groups, window, padding, has_bias, is_channels_last }, case);
    }
}

proptest! {
    #![proptest_config(cases(8))]

    /// There are enough pixels and channels for Winograd's method.
    #[test]
    fn three_by_three(
        images in [4..9_usize, 10..14, 10..14],
        [channels, filters] in [2..4_usize, 2..4],
        padding in [(0..3_usize, 0..3_usize), (0..3, 0..3)],
        [has_bias, is_channels_last] in any::<[bool; 2]>(),
        case in case(),
    ) {
        let groups = [1, 8 * channels, 8 * filters];
        check(Convolution { images, groups, window: THREE_BY_THREE, padding, has_bias, is_channels_last }, case);
    }
}

/// A large weight has one sum for its gradient, which the threads share. A large image is cut into blocks.
#[test]
fn large_weights_and_images() {
    let strided = [[3, 3], [2, 2], [1, 1]];
    for (images, groups, window) in [
        ([5, 13, 12], [1, 96, 88], THREE_BY_THREE),
        ([3, 19, 19], [1, 128, 116], strided),
        ([1, 100, 90], [1, 9, 5], strided),
        ([3, 70, 61], [2, 3, 5], strided),
        ([2, 50, 41], [20, 1, 1], THREE_BY_THREE),
    ] {
        check(
            Convolution {
                images,
                groups,
                window,
                padding: [(1, 1); 2],
                has_bias: true,
                is_channels_last: true,
            },
            PLAIN,
        );
    }
}
