//! [`Tuned`](crate::Tuned) for burn's layers, in terms of the [`ops`](crate::ops).

mod activation;
mod images;
mod linear;
mod norm;
mod transformer;

pub use linear::linear_cross_entropy;
pub use norm::batch_norm_layer;
pub use transformer::Sequences;
