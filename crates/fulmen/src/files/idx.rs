//! The format of MNIST: a type, a shape, and the values in row-major order.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::bytes::{self, MIB};
use super::in_file;
use crate::Error;

const LIMIT: u64 = 1024 * MIB;
const UNSIGNED_BYTE: u8 = 0x08;

/// An IDX array of unsigned bytes, such as MNIST's images or labels.
#[doc(alias = "MNIST")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Idx {
    shape: Vec<usize>,
    values: Vec<u8>,
}

impl Idx {
    /// Reads a file of up to 1 GiB, which must hold exactly what its header promises.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::parse(path.as_ref()).map_err(in_file(path.as_ref().display()))
    }

    /// The size of each dimension. There is at least one, and none is 0.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// All values, with the last dimension varying fastest.
    pub fn values(&self) -> &[u8] {
        &self.values
    }

    fn parse(path: &Path) -> Result<Self> {
        const SHORT_HEADER: &str = "it is truncated inside its header; fetch it again";
        let input = &mut bytes::open(path, LIMIT)?;
        let rank = match bytes::take(input, 4)?[..] {
            [0, 0, UNSIGNED_BYTE, rank @ 1..=255] => usize::from(rank),
            [0, 0, kind @ 0x09..=0x0e, _] => {
                bail!("its values have IDX type {kind:#04x}; save them as unsigned bytes (0x08)")
            }
            [_, _, _, _] => bail!("it is not an IDX file, which starts with the bytes 00 00 08"),
            _ => bail!(SHORT_HEADER),
        };
        let sizes = bytes::take(input, 4 * rank as u64)?;
        let shape: Vec<_> =
            sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
        ensure!(shape.len() == rank, SHORT_HEADER);

        let promised = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64));
        ensure!(promised > 0, "it is empty: its shape is {shape:?}");
        ensure!(
            promised <= LIMIT,
            "its header promises the shape {shape:?}, more than the limit of {} MiB",
            LIMIT / MIB
        );
        let values = bytes::take(input, promised + 1)?;
        let found = values.len() as u64;
        ensure!(found <= promised, "it holds more than the {promised} values of its shape {shape:?}");
        ensure!(
            found == promised,
            "it is truncated: it holds {found} of the {promised} values of its shape {shape:?}; fetch it again"
        );
        Ok(Self { shape, values })
    }
}
