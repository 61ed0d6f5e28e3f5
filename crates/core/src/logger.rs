//! The contract for recording a run, and the things that can be recorded.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

/// A destination for what a run logs. Only rank 0 calls its loggers, and an error fails the run.
///
/// A run calls `open`, then `rewind` if it continues an earlier attempt, then the `log_*` methods
/// with steps that never decrease, and last `close`. The same logger may then open another run.
#[allow(unused_variables)]
pub trait Logger: Any + Send {
    /// Starts recording. The folder may hold this logger's earlier files, which it continues.
    fn open(&mut self, run: &RunInfo) -> Result<()>;

    /// Forgets everything logged after `step`; those steps are about to run again. After a kill, the
    /// last record on disk may be cut short.
    fn rewind(&mut self, step: u64) -> Result<()> {
        Ok(())
    }

    /// Records the run's resolved configuration.
    fn log_hyperparameters(&mut self, values: &BTreeMap<String, serde_json::Value>) -> Result<()> {
        Ok(())
    }

    /// Records a step's values. Any name may first appear at any step, and values need not be finite.
    /// A step comes once during training, and may come again afterwards with more names (a test's).
    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()>;

    /// Records a text.
    fn log_text(&mut self, at: Stamp, name: &str, text: &str) -> Result<()> {
        Ok(())
    }

    /// Records a picture.
    fn log_image(&mut self, at: Stamp, name: &str, image: &Image) -> Result<()> {
        Ok(())
    }

    /// Records the distribution of `values`, binned as the logger sees fit.
    fn log_histogram(&mut self, at: Stamp, name: &str, values: &[f32]) -> Result<()> {
        Ok(())
    }

    /// Makes everything logged so far survive a kill. It is called before each checkpoint.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Ends the run.
    fn close(&mut self, status: Status) -> Result<()> {
        self.flush()
    }
}

/// The run that a logger records.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunInfo {
    /// The run folder, which exists.
    pub dir: PathBuf,
}

impl RunInfo {
    /// A run in `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }
}

/// When something was logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stamp {
    /// The step that it belongs to, from 1.
    pub step: u64,
    /// That step's epoch, from 0.
    pub epoch: u64,
}

impl Stamp {
    /// The stamp of `step` in `epoch`.
    pub fn new(step: u64, epoch: u64) -> Self {
        Self { step, epoch }
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It reached a limit, or a hook stopped it.
    Completed,
    /// A signal stopped it.
    Interrupted,
    /// An error ended it, or it diverged.
    Failed,
}

/// An 8-bit picture: rows from the top, with each pixel's channels side by side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) channels: usize,
    pub(crate) pixels: Vec<u8>,
}

impl Image {
    /// A grey (1 channel), RGB (3) or RGBA (4) picture.
    pub fn new(width: usize, height: usize, channels: usize, pixels: Vec<u8>) -> Result<Self> {
        ensure!(matches!(channels, 1 | 3 | 4), "an image has 1, 3 or 4 channels, not {channels}");
        let size = width.checked_mul(height).and_then(|area| area.checked_mul(channels));
        ensure!(
            !pixels.is_empty() && size == Some(pixels.len()),
            "{} bytes do not make an image of {width} × {height} pixels and {channels} channels",
            pixels.len()
        );
        Ok(Self { width, height, channels, pixels })
    }

    /// Reads a `[channels, height, width]` tensor whose values run from 0 to 1.
    pub fn from_tensor(tensor: burn::Tensor<3>) -> Result<Self> {
        let [channels, height, width] = tensor.dims();
        let values = tensor.without_autodiff().permute([1, 2, 0]).try_into_vec_as::<f32>()?;
        Self::new(width, height, channels, values.iter().map(|value| (value * 255.0).round() as u8).collect())
    }

    /// Pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// Bytes in a pixel: 1, 3 or 4.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The `height × width × channels` bytes.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }
}
