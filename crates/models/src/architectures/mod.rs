//! The reference architectures. Each is a plain burn module, whose layers run on the tuned operations.

mod bert;
mod gpt2;
mod layers;
mod llama;
mod resnet;

pub use bert::Bert;
pub use gpt2::Gpt2;
pub use llama::Llama;
pub use resnet::ResNet;
