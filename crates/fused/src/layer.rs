//! The layers, with their operands. `fulmen::ops` documents what each computes.

/// A layer's inputs begin with the differentiable ones. Its first output has the type of its first input, but for a
/// loss. Other outputs are f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    /// `[x, weight, bias?]` to `[y]`, all of one type. `x` and `y` may have any shape that holds their rows.
    Linear {
        /// The lengths of a row of `x` and of `y`.
        widths: [usize; 2],
        /// Whether the weight is stored as `[outputs, inputs]`.
        is_transposed: bool,
    },
    /// `[table, tokens]` to `[rows]`.
    Embedding {
        /// The token whose row gets no gradient.
        padding: i64,
    },
    /// `[x, up?]` to `[y]`. Only SwiGLU has `up`.
    Activation(Activation),
    /// `[x, weight, bias?]` to `[y]`. The weight and the bias have one type, which need not be that of `x`.
    Norm(Norm),
    /// `[x]` to `[y]`.
    Rotary {
        /// The base of the [frequencies](rotary_frequencies).
        theta: f64,
    },
    /// `[x, seed]` to `[y]`, with the [mask](crate::dropout) in which each element is a row.
    Dropout {
        /// The chance that an element is zeroed.
        probability: f64,
    },
    /// `[query, key, value, padding?, seed?]` to `[context, statistics]`. The statistics are
    /// `[2, batch, heads, length]`, and hold whatever the backward pass wants to know of each softmax.
    Attention(Attention),
    /// `[x, weight, bias?, targets]` to `[mean, count]`, which have one element each.
    CrossEntropy(CrossEntropy),
    /// `[x, weight, bias, shortcut?, mean?, variance?]` to `[y, mean?, variance?]`. The vectors are f32, and the
    /// statistics are either inputs or outputs.
    BatchNorm(BatchNorm),
}

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x · Φ(x)`.
    Gelu,
    /// Its approximation by `tanh`.
    GeluTanh,
    /// `silu(x) · up`.
    SwiGlu,
}

/// Layer norm or RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// Whether the mean is subtracted.
    pub is_centered: bool,
    /// It is added to the variance.
    pub epsilon: f64,
}

/// The settings of attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Whether later keys are hidden. The last query lines up with the last key.
    pub is_causal: bool,
    /// It multiplies the scores.
    pub scale: f64,
    /// The [mask](crate::dropout) has a row for each item, head and query in turn, and a column for each key.
    pub dropout: f64,
    /// The score of a hidden key. With none it has no weight, and a query that sees no key gives zeros.
    pub masked_score: Option<f64>,
}

/// The settings of a linear map with its loss. A target that is neither a class nor ignored makes the loss NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// Whether the weight is stored as `[classes, inputs]`.
    pub is_transposed: bool,
    /// The targets' type can hold it.
    pub ignore_index: Option<i64>,
    /// The share of each target that is spread over all classes.
    pub label_smoothing: f64,
}

/// The settings of batch norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    /// It is added to the variance.
    pub epsilon: f64,
    /// Whether a ReLU follows the shortcut.
    pub has_relu: bool,
}

impl Layer {
    /// Whether the backward pass needs the operand at `place`, counting the inputs and then the outputs. `wanted`
    /// says which inputs want a gradient.
    pub fn keeps(&self, place: usize, wanted: &[bool]) -> bool {
        match self {
            Self::Linear { .. } => place < 2 && wanted[1 - place],
            Self::Embedding { .. } | Self::Dropout { .. } => place == 1,
            Self::Activation(_) | Self::Norm(_) => place < 2,
            Self::Rotary { .. } => false,
            Self::Attention(_) => true,
            Self::CrossEntropy(_) => place != 4,
            Self::BatchNorm(norm) => matches!(place, 0 | 1 | 4 | 5 | 7 | 8) || (place == 6 && norm.has_relu),
        }
    }
}

/// How fast each pair of a head's features turns. They are rounded as in Hugging Face's transformers.
pub fn rotary_frequencies(theta: f64, size: usize) -> Vec<f32> {
    (0..size).step_by(2).map(|feature| (theta as f32).powf(feature as f32 / size as f32).recip()).collect()
}
