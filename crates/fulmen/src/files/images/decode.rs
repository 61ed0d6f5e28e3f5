//! An image file's pixels, upright and in RGB.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

pub(super) const ENDINGS: &[&str] = &[".jpg", ".jpeg", ".png", ".webp", ".bmp"];

pub(super) fn read(path: &Path) -> Result<RgbImage> {
    let bytes = std::fs::read(path).context("cannot read it")?;
    decode_image(&bytes)
}

/// A JPEG, PNG, WebP or BMP file's pixels, turned as its Exif data says and without any transparency. Unlike the
/// `image` crate, it refuses a damaged JPEG.
pub fn decode_image(bytes: &[u8]) -> Result<RgbImage> {
    // As text, since decoders report a truncated image as an `io::Error`, which is never skipped.
    decode(bytes).map_err(|cause| anyhow!("it is no whole JPEG, PNG, WebP or BMP image: {cause}"))
}

/// By the content, since published data sets have PNG files that are called `.JPEG`.
fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = if is_jpeg {
        decode_jpeg(bytes, decoder.dimensions())?.into()
    } else {
        DynamicImage::from_decoder(decoder)?
    };
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The `image` crate would fill the rest of a damaged file with grey, and report nothing.
fn decode_jpeg(bytes: &[u8], (width, height): (u32, u32)) -> Result<RgbImage> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.jpeg_set_out_colorspace(ColorSpace::RGB);
    // Stray bytes between the headers are common, and harmless.
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers()?;
    decoder.set_options(options.set_strict_mode(true));
    RgbImage::from_raw(width, height, decoder.decode()?).context("it has too few pixels")
}
