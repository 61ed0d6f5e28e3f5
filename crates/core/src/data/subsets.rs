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
        let own = format!("subset {:016x}", seed::derive(len as u64, Purpose::Subset, &checked));
        let (mut subset, fetch) = (self.clone(), self.fetch.clone());
        subset.fingerprint = Some(Vec::from_iter(self.fingerprint.iter().cloned().chain([own])).join(", "));
        subset.extent = Extent::Indexed { len: checked.len() };
        subset.fetch = Arc::new(move |key, seed| match key {
            Key::Index(index) => fetch(&Key::Index(checked[*index] as usize), seed),
            Key::Read(..) => unreachable!("a dataset's keys are indices"),
        });
        Ok(subset)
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
        let mut parts = Vec::new();
        for (part, fraction) in fractions.iter().enumerate() {
            if end(part) == end(part + 1) {
                refuse!("{fraction} of {} items is none; give a larger fraction", order.len());
            }
            parts.push(self.sorted_subset(&[&order[end(part)..end(part + 1)]])?);
        }
        Ok(std::array::from_fn(|part| parts[part].clone()))
    }

    /// The training and the held-out items of each of `k` folds. Each item is held out once, and the folds depend
    /// only on `seed` and the number of items.
    #[doc(alias = "KFold")]
    pub fn folds(&self, k: usize, seed: u64) -> Result<Vec<(Self, Self)>> {
        let order = self.permutation(seed)?;
        if !(2..=order.len()).contains(&k) {
            refuse!("cannot make {k} folds; give 2 to the {} items", order.len());
        }
        let fold = |fold: usize| {
            let [start, end] = [fold, fold + 1].map(|folds| folds * order.len() / k);
            Ok((
                self.sorted_subset(&[&order[..start], &order[end..]])?,
                self.sorted_subset(&[&order[start..end]])?,
            ))
        };
        (0..k).map(fold).collect()
    }

    fn sorted_subset(&self, parts: &[&[usize]]) -> Result<Self> {
        let mut indices = parts.concat();
        indices.sort_unstable();
        self.subset(indices)
    }

    fn permutation(&self, seed: u64) -> Result<Vec<usize>> {
        let mut indices: Vec<_> = (0..self.len()?).collect();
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
