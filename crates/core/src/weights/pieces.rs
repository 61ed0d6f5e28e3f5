//! A saved tensor that may lie in several files.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use burn::store::{bridge, burn_pack};
use burn::tensor::{DType, TensorData};

/// The consecutive pieces of one flattened tensor. Only those that a read needs are read.
#[derive(Clone)]
pub(crate) struct Pieces {
    shape: Vec<usize>,
    pieces: Vec<burn_pack::Tensor>,
}

impl Pieces {
    /// Tensors that are in one piece each, by name.
    pub(crate) fn of_whole(tensors: Vec<burn_pack::Tensor>) -> BTreeMap<String, Self> {
        tensors
            .into_iter()
            .map(|it| (it.name.clone(), Self { shape: it.shape.to_vec(), pieces: vec![it] }))
            .collect()
    }

    /// Joins the pieces that have one name, in the order given. Each result is flat.
    pub(crate) fn join(pieces: Vec<burn_pack::Tensor>) -> Result<BTreeMap<String, Self>> {
        let mut all = BTreeMap::new();
        for piece in pieces {
            let Self { shape, pieces } =
                all.entry(piece.name.clone()).or_insert(Self { shape: vec![0], pieces: vec![] });
            let is_alike = piece.dtype.is_float() && pieces.iter().all(|other| other.dtype == piece.dtype);
            ensure!(is_alike, "the shards of `{}` are not all of one float type", piece.name);
            shape[0] += piece.shape.num_elements();
            pieces.push(piece);
        }
        Ok(all)
    }

    pub(crate) fn reshaped(self, shape: &[usize]) -> Result<Self> {
        let (name, found) = (&self.pieces[0].name, self.elements());
        let wanted = shape.iter().try_fold(1_usize, |product, &length| product.checked_mul(length));
        ensure!(
            wanted == Some(found),
            "`{name}` has {found} elements, which do not make the shape {shape:?}"
        );
        Ok(Self { shape: shape.to_vec(), ..self })
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.pieces[0].dtype
    }

    /// Some of the elements, flat.
    pub(crate) fn read(&self, range: Range<usize>) -> Result<TensorData> {
        let (width, mut start) = (self.dtype().size(), 0);
        let mut bytes = Vec::with_capacity(range.len() * width);
        for piece in &self.pieces {
            let end = start + piece.shape.num_elements();
            let (from, to) = (range.start.max(start), range.end.min(end));
            if from < to {
                bytes.extend_from_slice(
                    &bridge::to_data(piece)?.as_bytes()[(from - start) * width..(to - start) * width],
                );
            }
            start = end;
        }
        Ok(TensorData::from_bytes_vec(bytes, [range.len()], self.dtype()))
    }

    /// The whole tensor, which is read when it is used.
    pub(crate) fn whole(&self) -> burn_pack::Tensor {
        if let [only] = &self.pieces[..]
            && only.shape[..] == self.shape
        {
            return only.clone();
        }
        let this = self.clone();
        bridge::deferred(
            self.pieces[0].name.clone(),
            self.dtype(),
            self.shape.clone().into(),
            None,
            move || {
                let flat = this
                    .read(0..this.elements())
                    .map_err(|cause| burn_pack::Error::IoError(format!("{cause:#}")))?;
                Ok(TensorData::from_bytes(flat.into_parts().0, this.shape.clone(), this.dtype()))
            },
        )
    }
}
