//! Labelled grey images, or rows of any numbers: the built-in digits, a CSV file or an IDX folder.

#[path = "table.rs"]
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use fulmen::files::{Csv, Idx, Table};
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};
use table::TableArgs;

const DIGITS: &[u8] = include_bytes!("digits.csv.gz");
/// The models' first layers grow with the image.
const MOST_PIXELS: usize = 256 * 256;

#[derive(clap::Args, Serialize, Deserialize)]
pub(crate) struct DataArgs {
    /// A folder of IDX files, such as Fashion-MNIST's, or a CSV file [default: the UCI digits]
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// The CSV column of the labels, by header or from 1 [default: `label`, `class`, `target` or the last]
    #[arg(long, value_name = "NAME|N")]
    label_column: Option<String>,
    /// A CSV column to leave out, by header or by number from 1; give the flag once for each
    #[arg(long, value_name = "COLUMN")]
    #[serde(default)]
    ignore_column: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableArgs,
}

pub(crate) struct Batch {
    /// `[items, 1, height, width]`, from -1 to 1.
    pub(crate) pixels: Tensor<4>,
    pub(crate) labels: Tensor<1, Int>,
}

pub(crate) struct Images {
    /// Height and width. Rows that do not make a square have a height of 1.
    pub(crate) size: [usize; 2],
    pub(crate) classes: Vec<String>,
    pub(crate) train: DataLoader<Batch>,
    pub(crate) held_out: DataLoader<Batch>,
}

type Item = (Vec<f32>, i32);

impl Images {
    pub(crate) fn load(DataArgs { data, label_column, ignore_column, table }: &DataArgs) -> Result<Self> {
        let from_csv = |file: Csv| {
            let file = label_column.iter().fold(table.apply(file)?, |file, column| file.label(column));
            ignore_column.iter().fold(file, |file, column| file.ignore(column)).classification()
        };
        let path = data.as_deref().unwrap_or(Path::new("the digits"));
        let images = match data {
            None => Self::from_table(&from_csv(Csv::from_bytes("the digits", DIGITS)?)?),
            Some(file) if !file.is_dir() => Self::from_table(&from_csv(Csv::read(file)?)?),
            Some(folder) => {
                let misplaced =
                    "label_column and ignore_column are for a CSV file, and data is a folder; drop them";
                ensure!(
                    label_column.is_none() && ignore_column.is_empty(),
                    fulmen::Error::Config(misplaced.to_owned())
                );
                let misplaced = "header, delimiter, skip_rows, skip_line, missing_value and drop_missing are for a \
                                 CSV file, and data is a folder; drop them";
                ensure!(*table == TableArgs::default(), fulmen::Error::Config(misplaced.to_owned()));
                Self::from_idx(Split::read(folder, &["train"])?, Split::read(folder, &["t10k", "test"])?)
            }
        };
        images.with_context(|| path.display().to_string())
    }

    /// The held-out images serve every stage but training.
    pub(crate) fn batches(&self, size: usize) -> Data<Batch> {
        let held_out = self.held_out.clone().batch_size(size);
        let data = Data::new().train(self.train.clone().batch_size(size).shuffle());
        data.val(held_out.clone()).test(held_out.clone()).predict(held_out)
    }

    fn new(
        size: [usize; 2],
        classes: Vec<String>,
        train: Source<Item>,
        held_out: Source<Item>,
    ) -> Result<Self> {
        let [height, width] = size;
        ensure!(
            height * width <= MOST_PIXELS,
            "{height}×{width} values in an item exceed the limit of {MOST_PIXELS}"
        );
        let collate = move |items: Vec<Item>, device: &Device| {
            let (pixels, labels): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            let pixels = TensorData::new(pixels.concat(), [labels.len(), 1, height, width]);
            Batch {
                pixels: Tensor::from_data(pixels, device),
                labels: Tensor::from_data(&labels[..], device),
            }
        };
        Ok(Self { size, classes, train: train.collate(collate), held_out: held_out.collate(collate) })
    }

    /// Holds out every fifth row of each class, so that the split is the same for every seed.
    fn from_table(table: &Table<usize>) -> Result<Self> {
        let (mut train, mut held_out) = (Vec::new(), Vec::new());
        let mut seen = vec![0; table.classes().len()];
        for (row, class) in table.rows() {
            seen[class] += 1;
            if seen[class] % 5 == 0 { &mut held_out } else { &mut train }.push((row.to_vec(), class as i32));
        }
        ensure!(
            !held_out.is_empty(),
            "no class has the 5 rows that it takes to hold one out for validation; add rows, or check --label-column"
        );

        for column in 0..table.width() {
            let values = train.iter().map(|(row, _)| f64::from(row[column]));
            let (low, high) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN, f64::max));
            for (row, _) in train.iter_mut().chain(&mut held_out) {
                let part = if low < high { (f64::from(row[column]) - low) / (high - low) } else { 0.0 };
                row[column] = (2.0 * part.clamp(0.0, 1.0) - 1.0) as f32;
            }
        }
        let side = table.width().isqrt();
        let size = if side * side == table.width() { [side, side] } else { [1, table.width()] };
        Self::new(size, table.classes().to_vec(), Source::items(train), Source::items(held_out))
    }

    fn from_idx(train: Split, test: Split) -> Result<Self> {
        let (size, other) = (train.size, test.size);
        ensure!(size == other, "the training images are {size:?} pixels, but the test images {other:?}");
        let last_class = train.labels.values().iter().chain(test.labels.values()).max().copied();
        let classes = (0..=last_class.unwrap_or(0)).map(|class| class.to_string()).collect();
        Self::new(size, classes, train.into_source(), test.into_source())
    }
}

/// A pair of IDX files. The pixels stay bytes until a batch needs them, a quarter of the memory.
struct Split {
    size: [usize; 2],
    images: Idx,
    labels: Idx,
}

impl Split {
    fn read(folder: &Path, names: &[&str]) -> Result<Self> {
        let paths = [find(folder, names, "images-idx3")?, find(folder, names, "labels-idx1")?];
        let (images, labels) = (Idx::read(&paths[0])?, Idx::read(&paths[1])?);
        match (images.shape(), labels.shape()) {
            (&[count, height, width], &[labelled]) if count == labelled => {
                Ok(Self { size: [height, width], images, labels })
            }
            (images, labels) => anyhow::bail!(
                "{} has the shape {images:?} and {} has {labels:?}; expected [n, height, width] and [n]",
                paths[0].display(),
                paths[1].display()
            ),
        }
    }

    fn into_source(self) -> Source<Item> {
        let area = self.size[0] * self.size[1];
        Source::from_fn(self.labels.values().len(), move |index| {
            let pixels = self.images.values()[index * area..][..area].iter();
            Ok((
                pixels.map(|&pixel| f32::from(pixel) / 127.5 - 1.0).collect(),
                self.labels.values()[index].into(),
            ))
        })
    }
}

/// Mirrors differ in their prefixes, in `.idx` or `-idx`, and in compression.
fn find(folder: &Path, splits: &[&str], kind: &str) -> Result<PathBuf> {
    let is_wanted = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = name.trim_end_matches(".gz").replace(['.', '_'], "-");
        let is_named = splits.iter().any(|split| name.ends_with(&format!("{split}-{kind}-ubyte")));
        is_named && !name.starts_with('-') && path.is_file()
    };
    let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    let found = entries.flatten().map(|entry| entry.path()).filter(is_wanted).min();
    found.with_context(|| format!("{} has no {}-{kind}-ubyte, gzipped or not", folder.display(), splits[0]))
}
