//! Folders of images. `fixtures/data/write.py` makes the files, and records what Pillow reads from them.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use fulmen::files::image::{Rgb, RgbImage};
use fulmen::files::{ImageFolder, ImageTransform};
use fulmen::prelude::*;
use fulmen::rand::SeedableRng;
use fulmen::{Error, HostRng};

use crate::subsets::items_of;
use crate::support::*;

fn loaded(source: Source<(RgbImage, usize)>) -> Result<Vec<(RgbImage, usize)>, Error> {
    let (sender, images) = std::sync::mpsc::channel();
    items_of(source.transform(move |item, _| Ok(sender.send(item).map_or(0, |()| 1))))?;
    Ok(images.try_iter().collect())
}

fn put(dir: &Path, name: &str, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
    fs::write(dir.join(name), bytes).unwrap();
}

fn sample(name: &str) -> Vec<u8> {
    fs::read(fixture("data/images/all").join(name)).unwrap()
}

#[test]
fn every_kind_of_file_is_cropped_and_scaled_as_by_pillow() -> Result<()> {
    let expected: Vec<(String, Vec<u8>)> = serde_json::from_slice(&fs::read(fixture("data/images.json"))?)?;
    let images = loaded(ImageFolder::open(fixture("data/images"))?.source())?;
    assert_eq!(images.len(), expected.len());
    let transform = ImageTransform::center_crop(4, 0.75).normalize([0.5, 0.25, 0.0], [0.5, 0.25, 2.0]);
    for ((image, _), (name, pixels)) in images.iter().zip(expected) {
        let values = transform.apply(image, &mut HostRng::seed_from_u64(0))?;
        for (index, (value, pixel)) in values.iter().zip(pixels).enumerate() {
            let (mean, deviation) = [(0.5, 0.5), (0.25, 0.25), (0.0, 2.0)][index / 16];
            // JPEG decoders may round differently.
            assert!(
                ((value * deviation + mean) * 255.0 - f32::from(pixel)).abs() <= 2.01,
                "{name}: {values:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn classes_are_numbered_by_name_whatever_else_the_folder_holds() -> Result<()> {
    let root = tempfile::tempdir()?;
    let (train, val) = (root.path().join("train"), root.path().join("val"));
    for name in [
        "b/2.PNG",
        "b/deep/1.jpeg",
        "a/1.png",
        "e\u{301}/1.png",
        "loose.png",
        "__MACOSX/a/1.png",
        ".git/1.png",
    ] {
        put(&train, name, sample("rgb.png"));
    }
    ["a/._1.png", "a/Thumbs.db", "a/photo.heic"].into_iter().for_each(|name| put(&train, name, "no image"));
    let (folder, warnings) = diagnostics(|| ImageFolder::open(&train).unwrap());
    assert_eq!(folder.classes(), ["a", "b", "é"]);
    assert!(warnings.contains("1 file(s), such as") && warnings.contains("1 image(s)"), "{warnings}");
    let classes = |folder: ImageFolder| items_of(folder.source().transform(|(_, class), _| Ok(class)));
    put(&val, "é/1.png", sample("rgb.png"));
    assert_eq!(classes(ImageFolder::with_classes(&val, folder.classes())?)?, [2]);

    put(&val, "c/1.png", sample("rgb.png"));
    assert_fails(ImageFolder::with_classes(&val, folder.classes()), &["no class `c`"]);
    assert_eq!(classes(folder)?, [0, 1, 1, 2]);
    put(&val, "d/notes.txt", "");
    assert_fails(ImageFolder::open(&val), &["d: it has no file that ends in .jpg"]);
    assert_fails(ImageFolder::open(train.join("a")), &["no subfolders"]);
    Ok(())
}

#[test]
fn a_truncated_image_is_named_or_skipped() -> Result<()> {
    for name in ["rgb.jpg", "progressive.jpg", "rgb.png", "rgb.webp", "rgb.bmp"] {
        let (dir, whole) = (tempfile::tempdir()?, sample(name));
        put(dir.path(), "a/whole.png", &whole);
        for len in [0, 30, whole.len() - 40] {
            put(dir.path(), &format!("a/cut-{name}"), &whole[..len]);
            let source = ImageFolder::open(dir.path())?.source();
            assert_fails(loaded(source.clone()), &[&format!("cut-{name}: it is no whole")]);
            assert_eq!(loaded(source.skip_corrupt())?.len(), 1);
        }
    }
    Ok(())
}

#[test]
fn random_crops_keep_their_bounds_and_flip_half_of_the_images() -> Result<()> {
    // Each pixel holds its own column and row.
    let image = RgbImage::from_fn(200, 100, |x, y| Rgb([x as u8, y as u8, 0]));
    let (transform, mut rng) =
        (ImageTransform::random_crop(8, 0.25).random_flip(), HostRng::seed_from_u64(0));
    let (mut flips, mut lefts) = (0, std::collections::BTreeSet::new());
    for _ in 0..100 {
        let values = transform.apply(&image, &mut rng)?;
        let [width, height] =
            [(2, 5), (64 + 16, 64 + 40)].map(|(from, to)| (values[to] - values[from]) * 255.0 * 8.0 / 3.0);
        flips += usize::from(width < 0.0);
        lefts.insert((values[2].min(values[5]) * 255.0) as u8);
        assert!(width.abs() * height > 0.25 * 20_000.0 * 0.9, "{width} by {height}");
        assert!((0.7..1.42).contains(&(width.abs() / height)), "{width} by {height}");
    }
    assert!((35..=65).contains(&flips) && lefts.len() > 40, "{flips} flips, from {lefts:?}");
    let error = ImageTransform::random_crop(8, 0.0).apply(&image, &mut rng).unwrap_err();
    assert!(error.to_string().contains("cannot take 0 of an image"));
    Ok(())
}

/// Notes the first pixel of each image.
struct Viewer(Arc<Mutex<Vec<f32>>>);

impl Task for Viewer {
    type Model = Pair;
    type Batch = (Tensor<4>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Pair> {
        steady().configure_model(device)
    }

    fn configure_optimizers(&self, _: &Pair, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(1.0))
    }

    fn training_step(&self, pair: &Pair, (images, classes): Self::Batch, step: &mut Step) -> Result<Loss> {
        assert_eq!((images.dims(), classes.dims()), ([step.items(), 3, 6, 6], [step.items()]));
        self.0.lock().unwrap().extend(images.slice(s![.., 0, 0, 0]).try_into_vec_as::<f32>()?);
        Ok(pair.slope(1.0).into())
    }
}

#[test]
fn a_loader_draws_the_same_with_any_workers_and_anew_each_epoch() -> Result<()> {
    let images = ImageFolder::open(fixture("data/images"))?.source();
    let seen = |workers, batch| -> Result<_> {
        let loader = ImageTransform::random_crop(6, 0.1).random_flip().loader(images.clone());
        let loader = loader.batch_size(batch).num_workers(workers);
        let fitted = quiet().max_epochs(2).build()?.fit(Viewer(Arc::default()), loader)?;
        Ok(fitted.task.0.lock().unwrap().clone())
    };
    let pixels = seen(0, 4)?;
    assert!(pixels == seen(2, 3)? && pixels[..pixels.len() / 2] != pixels[pixels.len() / 2..]);
    Ok(())
}
