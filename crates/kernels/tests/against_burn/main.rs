//! Each operation and tuned layer against burn's own, forward and backward, on odd shapes and strided inputs.

mod attention;
mod convolution;
mod cross_entropy;
mod dropout;
mod harness;
mod layers;
mod linear;
mod memory;
mod norms;
mod others;
mod shapes;
