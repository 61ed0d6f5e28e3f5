//! Batch normalization.

use burn::tensor::activation::relu;
use burn::tensor::{Tensor, module};
use fulmen_autodiff::internal::{erase, synchronizes_batch_norm};
use fulmen_fused::{BatchNorm, Layer, Spec};

use super::synchronized::synchronized;
use super::{accumulator, convert};
use crate::cpu::{self, Epilogue};
use crate::fused::Fused;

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
/// The variance is the biased one. The statistics have no autodiff, and are f32 when `x` has 16 bits. Under the
/// trainer's option `sync_batchnorm` they are those of all devices' micro-batches together.
#[track_caller]
pub fn batch_norm<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f64,
) -> (Tensor<D>, Statistics) {
    let epilogue = Epilogue { shortcut: None, has_relu: false };
    normalize("batch_norm", x, [weight, bias], None, epsilon, epilogue).into_pair()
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
    normalize("batch_norm_with", x, [weight, bias], Some(statistics), epsilon, epilogue).output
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
    let epilogue = Epilogue { shortcut, has_relu: true };
    normalize("batch_norm_relu", x, [weight, bias], statistics, epsilon, epilogue).into_pair()
}

pub(crate) struct Normalized<const D: usize> {
    pub(crate) output: Tensor<D>,
    pub(crate) statistics: Statistics,
    /// The values behind each statistic, if they are those of all devices.
    pub(crate) shared_count: Option<Tensor<1>>,
}

impl<const D: usize> Normalized<D> {
    fn into_pair(self) -> (Tensor<D>, Statistics) {
        (self.output, self.statistics)
    }
}

#[track_caller]
pub(crate) fn normalize<const D: usize>(
    op: &str,
    x: Tensor<D>,
    [weight, bias]: [Tensor<1>; 2],
    given: Option<Statistics>,
    epsilon: f64,
    Epilogue { shortcut, has_relu }: Epilogue<D>,
) -> Normalized<D> {
    let (shape, wide, other) = (x.dims(), accumulator(x.dtype()), shortcut.as_ref().unwrap_or(&x).dims());
    assert!(shape == other, "{op}: an input of shape {shape:?} does not fit a shortcut of shape {other:?}");
    let epilogue = Epilogue { shortcut: shortcut.map(|shortcut| shortcut.cast(x.dtype())), has_relu };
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
    if given.is_none() && synchronizes_batch_norm() {
        return synchronized(x, [weight, bias], epsilon, epilogue);
    }
    let (output, statistics) = on_this_device(x, [weight, bias], given, epsilon, epilogue);
    Normalized { output, statistics, shared_count: None }
}

/// The vectors are in the type that `x` is summed in.
pub(super) fn on_this_device<const D: usize>(
    x: Tensor<D>,
    [weight, bias]: [Tensor<1>; 2],
    given: Option<[Tensor<1>; 2]>,
    epsilon: f64,
    epilogue: Epilogue<D>,
) -> (Tensor<D>, Statistics) {
    let layer = Layer::BatchNorm(BatchNorm { epsilon, has_relu: epilogue.has_relu });
    if let Some(fused) = Fused::find(layer, &x, &[]) {
        let (output, statistic) = (Spec::of(&x), given.is_none().then(|| Spec::of(&weight)));
        let [mean, variance] = given.clone().map_or([None, None], |given| given.map(Some));
        let inputs = [Some(erase(x)), Some(weight), Some(bias), epilogue.shortcut.map(erase)];
        let (output, found) =
            fused.with(mean).with(variance).apply(inputs, output, [statistic.clone(), statistic]);
        let [mean, variance] = given.unwrap_or_else(|| found.map(|it| it.expect("it was asked for")));
        return (output, Statistics { mean, variance });
    }
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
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
