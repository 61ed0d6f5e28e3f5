//! Folders of images by class, and the usual crops, flips and normalization.

mod decode;
mod folder;
mod transform;

pub use decode::decode_image;
pub use folder::ImageFolder;
pub use transform::ImageTransform;
