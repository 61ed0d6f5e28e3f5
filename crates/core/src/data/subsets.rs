//! Parts of a source: chosen items, random splits and folds.

use std::sync::Arc;

use super::Source;
use super::loader::{Extent, Key};
use crate::error::{Result, refuse};
use crate::seed::{self, Purpose};

impl<I: 'static> Source<I> {
    /// The items at `indices`, in that order.
    #[doc(alias = "Subset")]
    pub fn subset(&self, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (len, mut checked) = (self.len()?, Vec::new());
        for index in indices {
            if index >= len {
                refuse!("a subset asks for item {index} of {len}; count from 0");
            }
            checked.push(index as u64);
        }
        Ok(self.at(checked))
    }

    /// Deals the items at random into parts with these `fractions` of them, which add up to 1. The parts depend
    /// only on `seed` and the number of items, and each keeps the items' order.
    #[doc(alias("random_split", "train_test_split"))]
    pub fn split<const N: usize>(&self, fractions: [f64; N], seed: u64) -> Result<[Self; N]> {
        let (order, sum) = (self.permutation(seed)?, fractions.iter().sum::<f64>());
        if !(fractions.iter().all(|&fraction| fraction > 0.0) && (sum - 1.0).abs() < 1e-6) {
            refuse!("cannot split into {fractions:?}; give fractions above 0 that add up to 1");
        }
        let end =
            |parts| (fractions[..parts].iter().sum::<f64>() / sum * order.len() as f64).round() as usize;
        for (part, fraction) in fractions.iter().enumerate() {
            if end(part) == end(part + 1) {
                refuse!("{fraction} of {} items is none; give a larger fraction", order.len());
            }
        }
        Ok(std::array::from_fn(|part| self.in_order(&[&order[end(part)..end(part + 1)]])))
    }

    /// The training and the held-out items of each of `k` folds. Each item is held out once, and the folds depend
    /// only on `seed` and the number of items.
    #[doc(alias = "KFold")]
    pub fn folds(&self, k: usize, seed: u64) -> Result<impl ExactSizeIterator<Item = (Self, Self)> + use<I>> {
        let order = self.permutation(seed)?;
        if !(2..=order.len()).contains(&k) {
            refuse!("cannot make {k} folds; give 2 to the {} items", order.len());
        }
        let all = self.clone();
        Ok((0..k).map(move |fold| {
            let [start, end] = [fold, fold + 1].map(|folds| folds * order.len() / k);
            (all.in_order(&[&order[..start], &order[end..]]), all.in_order(&[&order[start..end]]))
        }))
    }

    fn in_order(&self, parts: &[&[u64]]) -> Self {
        let mut indices = parts.concat();
        indices.sort_unstable();
        self.at(indices)
    }

    fn at(&self, indices: Vec<u64>) -> Self {
        let hash = seed::derive(0, Purpose::Subset, &indices);
        let (mut subset, fetch) =
            (self.clone().fingerprint(format!("subset {hash:016x}")), self.fetch.clone());
        subset.extent = Extent::Indexed { len: indices.len() };
        subset.fetch = Arc::new(move |key, seed| match key {
            Key::Index(index) => fetch(&Key::Index(indices[*index] as usize), seed),
            Key::Read(..) => unreachable!("a dataset's keys are indices"),
        });
        subset
    }

    fn permutation(&self, seed: u64) -> Result<Vec<u64>> {
        let mut indices: Vec<_> = (0..self.len()? as u64).collect();
        seed::shuffle(&mut indices, &mut seed::host_rng(seed::derive(seed, Purpose::Subset, &[])));
        Ok(indices)
    }

    fn len(&self) -> Result<usize> {
        match self.extent {
            Extent::Indexed { len } => Ok(len),
            Extent::Stream { .. } => {
                refuse!("a stream has no indices to choose from; make a stream of other files for each part")
            }
        }
    }
}
