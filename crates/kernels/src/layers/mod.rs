//! One file for each of burn's layers. Each has a `try_tuned`, which gives nothing where burn has to do the work.
//! That includes shapes that do not fit, so that the mistake is reported in burn's words.

mod attention;
mod convolution;
mod cross_entropy;
mod gelu;
mod layer_norm;
mod linear;
mod pooling;
mod transformer;
mod windows;

pub use cross_entropy::linear_cross_entropy;
pub use transformer::Sequences;
