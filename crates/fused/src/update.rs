//! An optimizer's step over many weights.

/// Its inputs are `[coefficients, factor?]`, and then `[weight, working_copy?, first?, second?, gradient]` for each
/// weight. Its outputs are the first four of those, updated.
///
/// The `coefficients` are a flattened matrix with a column for each [`Coefficient`]. They, the moments and the flat
/// gradient are f32, and a working copy is its weight in 16 bits. All weights of a call have one type, and so have their copies.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// It decides which moments there are.
    pub rule: Rule,
    /// Whether gradients are kept within [`Coefficient::Limit`].
    pub clamps: bool,
    /// Each weight's row of the coefficients.
    pub rows: Vec<u32>,
}

impl Update {
    /// The inputs before those of the first weight.
    pub const SHARED_INPUTS: usize = 2;
    /// The inputs for each weight.
    pub const INPUTS: usize = 5;
    /// The outputs for each weight.
    pub const OUTPUTS: usize = 4;
}

/// How a gradient `g` becomes a `change`, for `weight = weight * Shrink - change * LearningRate`.
///
/// Before that, `g` is multiplied by `Scale`, clamped or multiplied by the `factor`, and given `weight * Penalty`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// The change is `g`.
    Sgd,
    /// `first = first * Beta1 + g` is the change.
    Momentum,
    /// The same `first`, and the change is `first * Beta1 + g`.
    Nesterov,
    /// The moments are running means of `g` and `g²`, and the change is
    /// `first / Correction1 / (sqrt(second / Correction2) + Epsilon)`.
    Adam,
}

impl Rule {
    /// How many moments it has.
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Momentum | Self::Nesterov => 1,
            Self::Adam => 2,
        }
    }
}

/// A column of the coefficients. They are a tensor and not settings, since they change with every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the formulas of `Rule` define them")]
pub enum Coefficient {
    Scale,
    Limit,
    Penalty,
    Shrink,
    LearningRate,
    Beta1,
    Beta2,
    Correction1,
    Correction2,
    Epsilon,
}

impl Coefficient {
    /// How many there are.
    pub const COUNT: usize = Self::Epsilon as usize + 1;
}
