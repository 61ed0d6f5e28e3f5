//! From images of any size to batches for a model.

use anyhow::{Result, ensure};
use burn::tensor::{Device, Int, Tensor, TensorData};
use fulmen_core::data::{DataLoader, Source};
use fulmen_core::rand::RngExt;
use image::RgbImage;
use image::imageops::{self, FilterType};

use crate::HostRng;

const LARGEST_SIZE: u32 = 8192;
/// Of a random crop's width to its height, and of its height to its width.
const WIDEST_RATIO: f64 = 4.0 / 3.0;

/// Crops an image, scales it to a square, and flips and normalizes it. Values run from 0 to 1 until they are
/// normalized.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ImageTransform {
    size: u32,
    crop: Crop,
    flips: bool,
    mean: [f32; 3],
    deviation: [f32; 3],
}

#[derive(Clone, Copy, Debug)]
enum Crop {
    Center { side: f64 },
    Random { least_area: f64 },
}

/// Left, top, width and height.
type Rectangle = [u32; 4];

impl ImageTransform {
    /// The mean of each channel in ImageNet, which most pretrained models expect.
    pub const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    /// The standard deviation of each channel in ImageNet.
    pub const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];

    /// The central square with this `fraction` of the shorter side, scaled to `size`. ImageNet's is 0.875.
    pub fn center_crop(size: u32, fraction: f64) -> Self {
        Self::new(size, Crop::Center { side: fraction })
    }

    /// A random rectangle with at least `least_area` of the image and sides no further apart than 3 to 4, scaled to
    /// `size`. ImageNet's is 0.08.
    #[doc(alias = "RandomResizedCrop")]
    pub fn random_crop(size: u32, least_area: f64) -> Self {
        Self::new(size, Crop::Random { least_area })
    }

    fn new(size: u32, crop: Crop) -> Self {
        Self { size, crop, flips: false, mean: [0.0; 3], deviation: [1.0; 3] }
    }

    /// Mirrors half of the images from left to right.
    #[doc(alias = "RandomHorizontalFlip")]
    pub fn random_flip(self) -> Self {
        Self { flips: true, ..self }
    }

    /// Subtracts each channel's `mean`, and divides by its `std`.
    pub fn normalize(self, mean: [f32; 3], std: [f32; 3]) -> Self {
        Self { mean, deviation: std, ..self }
    }

    /// A loader of `[items, 3, size, size]` images and their classes.
    pub fn loader(self, images: Source<(RgbImage, usize)>) -> DataLoader<(Tensor<4>, Tensor<1, Int>)> {
        let transformed =
            images.transform(move |(image, class), rng| Ok((self.apply(&image, rng)?, class as i64)));
        transformed.collate(move |items, device: &Device| {
            let (pixels, classes): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            let shape = [classes.len(), 3, self.size as usize, self.size as usize];
            (
                Tensor::from_data(TensorData::new(pixels.concat(), shape), device),
                Tensor::from_ints(&classes[..], device),
            )
        })
    }

    /// One image's values, by channel, row and column, for a loader of your own.
    pub fn apply(&self, image: &RgbImage, rng: &mut HostRng) -> Result<Vec<f32>> {
        self.check()?;
        let (width, height) = image.dimensions();
        ensure!(width > 0 && height > 0, "the image has {width}×{height} pixels");
        let [left, top, width, height] = match self.crop {
            Crop::Center { side } => {
                let side = f64::from(width.min(height)) * side;
                centered(image, side, side)
            }
            Crop::Random { least_area } => random_rectangle(image, least_area, rng),
        };
        let cropped = imageops::crop_imm(image, left, top, width, height);
        let mut scaled = imageops::resize(&*cropped, self.size, self.size, FilterType::Triangle);
        if self.flips && rng.random() {
            imageops::flip_horizontal_in_place(&mut scaled);
        }
        let channel = |channel: usize| {
            let (mean, deviation) = (self.mean[channel], self.deviation[channel]);
            scaled.pixels().map(move |pixel| (f32::from(pixel[channel]) / 255.0 - mean) / deviation)
        };
        Ok((0..3).flat_map(channel).collect())
    }

    fn check(&self) -> Result<()> {
        let Self { size, crop: Crop::Center { side: part } | Crop::Random { least_area: part }, .. } = *self;
        ensure!(
            (1..=LARGEST_SIZE).contains(&size),
            "a crop cannot have size {size}; give 1 to {LARGEST_SIZE}"
        );
        ensure!(
            part > 0.0 && part <= 1.0,
            "a crop cannot take {part} of an image; give above 0, and up to 1"
        );
        ensure!(
            self.mean.iter().all(|mean| mean.is_finite())
                && self.deviation.iter().all(|it| it.is_finite() && *it > 0.0),
            "cannot normalize by {:?} and {:?}; give finite means, and deviations above 0",
            self.mean,
            self.deviation
        );
        Ok(())
    }
}

fn centered(image: &RgbImage, width: f64, height: f64) -> Rectangle {
    let [width, height] = [width, height].map(|side| (side.round() as u32).max(1));
    [(image.width() - width) / 2, (image.height() - height) / 2, width, height]
}

/// As in Inception's training: the area is uniform, and so is the logarithm of the ratio.
fn random_rectangle(image: &RgbImage, least_area: f64, rng: &mut HostRng) -> Rectangle {
    let (full_width, full_height) = (f64::from(image.width()), f64::from(image.height()));
    for _ in 0..10 {
        let area = full_width * full_height * rng.random_range(least_area..=1.0);
        let ratio = WIDEST_RATIO.powf(rng.random_range(-1.0..=1.0));
        let [width, height] = [area * ratio, area / ratio].map(|square| square.sqrt().round() as u32);
        if (1..=image.width()).contains(&width) && (1..=image.height()).contains(&height) {
            let [left, top] =
                [image.width() - width, image.height() - height].map(|room| rng.random_range(0..=room));
            return [left, top, width, height];
        }
    }
    centered(image, full_width.min(full_height * WIDEST_RATIO), full_height.min(full_width * WIDEST_RATIO))
}
