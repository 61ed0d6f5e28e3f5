//! Batch normalization.

use burn::tensor::activation::relu;
use burn::tensor::{Tensor, module};

use super::{accumulator, convert};
use crate::cpu::{self, Epilogue};

/// A mean and a variance for each channel. They are constants, through which no gradient flows.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// Each channel's mean.
    pub mean: Tensor<1>,
    /// Each channel's variance.
    pub variance: Tensor<1>,
}

/// Normalizes each channel, which is axis 1, with its own statistics over all other axes, and returns those too.
///
/// The variance is the biased one. The statistics have no autodiff, and are f32 when `x` has 16 bits.
#[track_caller]
pub fn batch_norm<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f64,
) -> (Tensor<D>, Statistics) {
    normalize("batch_norm", x, [weight, bias], None, epsilon, Epilogue { shortcut: None, has_relu: false })
}

/// Normalizes each channel, which is axis 1, with the given statistics. They may have any float type.
#[track_caller]
pub fn batch_norm_with<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    statistics: Statistics,
    epsilon: f64,
) -> Tensor<D> {
    let epilogue = Epilogue { shortcut: None, has_relu: false };
    normalize("batch_norm_with", x, [weight, bias], Some(statistics), epsilon, epilogue).0
}

/// `relu(normalized + shortcut)`, which the CPU kernel computes in one pass, and the statistics that it used.
///
/// It normalizes like [`batch_norm_with`] if there are `statistics`, and otherwise like [`batch_norm`].
#[track_caller]
pub fn batch_norm_relu<const D: usize>(
    x: Tensor<D>,
    shortcut: Option<Tensor<D>>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    statistics: Option<Statistics>,
    epsilon: f64,
) -> (Tensor<D>, Statistics) {
    let (shape, other) = (x.dims(), shortcut.as_ref().unwrap_or(&x).dims());
    assert!(
        shape == other,
        "batch_norm_relu: an input of shape {shape:?} does not fit a shortcut of shape {other:?}"
    );
    let shortcut = shortcut.map(|shortcut| shortcut.cast(x.dtype()));
    normalize(
        "batch_norm_relu",
        x,
        [weight, bias],
        statistics,
        epsilon,
        Epilogue { shortcut, has_relu: true },
    )
}

#[track_caller]
fn normalize<const D: usize>(
    op: &str,
    x: Tensor<D>,
    [weight, bias]: [Tensor<1>; 2],
    given: Option<Statistics>,
    epsilon: f64,
    epilogue: Epilogue<D>,
) -> (Tensor<D>, Statistics) {
    let (shape, dtype, wide) = (x.dims(), x.dtype(), accumulator(x.dtype()));
    let given = given.map(|it| [it.mean, it.variance].map(|vector| convert(vector.without_autodiff(), wide)));
    let vectors = [&weight, &bias].into_iter().chain(given.iter().flatten());
    for (name, vector) in ["weight", "bias", "mean", "variance"].into_iter().zip(vectors) {
        let [length] = vector.dims();
        assert!(
            shape.get(1) == Some(&length),
            "{op}: axis 1 of an input of shape {shape:?} does not fit a {name} of shape [{length}]"
        );
    }
    let [weight, bias] = [weight, bias].map(|parameter| convert(parameter, wide));
    let tuned = cpu::batch_norm(
        &x,
        [&weight, &bias],
        given.as_ref().map(<[_; 2]>::each_ref),
        epsilon as f32,
        &epilogue,
    );
    tuned.unwrap_or_else(|| {
        let (mut output, [mean, variance]) = match given {
            Some([mean, variance]) => (
                module::batch_norm(x.cast(wide), weight, bias, mean.clone(), variance.clone(), epsilon),
                [mean, variance],
            ),
            None => {
                let found = module::batch_norm_train(x.cast(wide), weight, bias, epsilon);
                (found.output, [found.mean, found.variance].map(Tensor::without_autodiff))
            }
        };
        if let Some(shortcut) = epilogue.shortcut {
            output = output + shortcut.cast(wide);
        }
        let output = output.cast(dtype);
        (if epilogue.has_relu { relu(output) } else { output }, Statistics { mean, variance })
    })
}
