//! Sums what steps log, reading from the device as late as possible, and merges the ranks by name.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use burn::tensor::{DType, Device, Tensor};
use ciborium::Value as Cbor;
use serde::{Deserialize, Serialize};

use super::{Mean, Metric};
use crate::comm::Mesh;
use crate::error::{Error, guard_hook};

/// Bounds the device memory that unread values hold when log steps are far apart.
const MOST_UNREAD: usize = 1024;
/// The same for the encoded metrics that rank 0 collects under `min_ranks`.
const MOST_UNMERGED: usize = 1024;

pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) reading: Reading,
    pub(crate) weight: Option<f64>,
    pub(crate) per_epoch: bool,
}

type Update = Box<dyn FnOnce(&mut Total) -> Result<()> + Send>;

#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub(crate) enum Reading {
    Host(f64),
    Device(Tensor<1>),
    /// A deferred update of a metric.
    Tracked(Update),
}

impl Reading {
    pub(crate) fn tracked<M: Metric>(empty: M, input: M::Input) -> Self {
        Self::Tracked(Box::new(|total| {
            total.merge = Some(merge_encoded::<M>);
            let metric: &mut dyn Any = total.metric.get_or_insert_with(|| Box::new(empty)).as_mut();
            metric.downcast_mut::<M>().context("it is tracked with two different metrics")?.update(input)
        }))
    }
}

trait AnyMetric: Any + Send {
    fn encode(&self) -> Result<Cbor>;
    fn value(&self) -> f64;
}

impl<M: Metric> AnyMetric for M {
    fn encode(&self) -> Result<Cbor> {
        Ok(Cbor::serialized(self)?)
    }

    fn value(&self) -> f64 {
        self.compute()
    }
}

type Merge = fn(&[Cbor]) -> Result<Box<dyn AnyMetric>>;

fn merge_encoded<M: Metric>(parts: &[Cbor]) -> Result<Box<dyn AnyMetric>> {
    let mut parts = parts.iter().map(Cbor::deserialized::<M>);
    let mut merged = parts.next().context("no rank has it")??;
    for part in parts {
        merged.merge(part?);
    }
    Ok(Box::new(merged))
}

#[derive(Default)]
pub(crate) struct Total {
    /// The mean of logged values, and any encoded metrics from before a resume.
    part: Part,
    metric: Option<Box<dyn AnyMetric>>,
    /// Only a rank that has tracked a metric knows its type.
    merge: Option<Merge>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Part {
    mean: Mean,
    metrics: Vec<Cbor>,
}

/// An aggregator's sums without their types, for other ranks and for checkpoints.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Parts(BTreeMap<String, Part>);

impl Part {
    fn add(&mut self, other: Self) {
        self.mean.merge(other.mean);
        self.metrics.extend(other.metrics);
    }
}

impl Parts {
    /// Of the logged values, and not of tracked metrics.
    pub(crate) fn means(&self) -> impl Iterator<Item = (String, f64)> {
        let logged = self.0.iter().filter(|(_, part)| !part.mean.is_empty());
        logged.map(|(name, part)| (name.clone(), part.mean.compute()))
    }

    pub(crate) fn merge(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|(name, part)| self.0.entry(name).or_default().add(part));
        self
    }
}

#[derive(Default)]
pub(crate) struct Aggregator {
    unread: Vec<Entry>,
    totals: BTreeMap<String, Total>,
}

impl Aggregator {
    pub(crate) fn from_parts(parts: Parts) -> Self {
        let totals = parts.0.into_iter().map(|(name, part)| (name, Total { part, ..Total::default() }));
        Self { unread: Vec::new(), totals: totals.collect() }
    }

    pub(crate) fn push(&mut self, entry: Entry) {
        self.unread.push(entry);
    }

    /// A tracked metric cannot be copied, and is left out.
    pub(crate) fn push_copy(&mut self, entry: &Entry) {
        let reading = match &entry.reading {
            Reading::Host(value) => Reading::Host(*value),
            Reading::Device(tensor) => Reading::Device(tensor.clone()),
            Reading::Tracked(_) => return,
        };
        self.push(Entry { name: entry.name.clone(), reading, ..*entry });
    }

    pub(crate) fn clear(&mut self) {
        self.unread.clear();
        self.totals.clear();
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.totals.keys().chain(self.unread.iter().map(|entry| &entry.name)).cloned().collect()
    }

    pub(crate) fn read_if_full(&mut self) -> Result<(), Error> {
        if self.unread.len() >= MOST_UNREAD { self.read() } else { Ok(()) }
    }

    /// Adds the unread entries in order and in f64, so the sums do not depend on when this is called.
    pub(crate) fn read(&mut self) -> Result<(), Error> {
        let mut values = self.read_device_values().map_err(Error::Device)?.into_iter();
        for Entry { name, reading, weight, .. } in self.unread.drain(..) {
            let total = self.totals.entry(name.clone()).or_default();
            let weight = weight.unwrap_or(1.0);
            match reading {
                Reading::Host(value) => total.part.mean.add(value, weight),
                Reading::Device(_) => {
                    total.part.mean.add(values.next().expect("one was read for each"), weight)
                }
                Reading::Tracked(update) => guard_hook(|| format!("the metric `{name}`"), || update(total))?,
            }
        }
        Ok(())
    }

    /// Reads all logged tensors in one transfer.
    fn read_device_values(&self) -> Result<Vec<f64>> {
        let mut first_device: Option<Device> = None;
        let mut tensors = Vec::new();
        for entry in &self.unread {
            if let Reading::Device(tensor) = &entry.reading {
                let device = first_device.get_or_insert_with(|| tensor.device());
                tensors.push(tensor.clone().cast(DType::F32).to_device(device));
            }
        }
        if tensors.is_empty() { Ok(Vec::new()) } else { Ok(Tensor::cat(tensors, 0).try_into_vec_as()?) }
    }

    /// The sums of all ranks together. A collective.
    pub(crate) fn merged(&mut self, mesh: &Mesh) -> Result<Parts, Error> {
        mesh.merge(self.parts()?, Parts::merge)
    }

    /// Takes in one batch of a job that may lose ranks, where rank 0 keeps all sums. `own` has what this rank
    /// logged in it, and `all` the [`parts`](Self::parts) of every rank's.
    pub(crate) fn absorb(&mut self, own: Self, all: Parts, mesh: &Mesh) -> Result<(), Error> {
        for (name, part) in all.0 {
            let total = self.totals.entry(name.clone()).or_default();
            total.merge = total.merge.or(own.totals.get(&name).and_then(|own| own.merge));
            if mesh.is_first() {
                total.part.add(part);
            }
            if let Some(merge) = total.merge.filter(|_| total.part.metrics.len() >= MOST_UNMERGED) {
                let merged =
                    guard_hook(|| format!("the metric `{name}`"), || merge(&total.part.metrics)?.encode());
                total.part.metrics = vec![merged?];
            }
        }
        Ok(())
    }

    pub(crate) fn parts(&mut self) -> Result<Parts, Error> {
        self.read()?;
        let mut parts = BTreeMap::new();
        for (name, total) in &self.totals {
            let mut part = total.part.clone();
            let encode = || total.metric.as_ref().map(|metric| metric.encode()).transpose();
            part.metrics.extend(guard_hook(|| format!("serializing the metric `{name}`"), encode)?);
            parts.insert(name.clone(), part);
        }
        Ok(Parts(parts))
    }

    /// Replaces the sums with their values, which a resumed run can read without tracking anything. A collective.
    pub(crate) fn compute_in_place(&mut self, mesh: &Mesh) -> Result<(), Error> {
        for (name, value) in self.compute(mesh)?.into_iter().filter(|_| mesh.is_first()) {
            self.totals.entry(name).or_default().part.mean.add(value, 1.0);
        }
        Ok(())
    }

    /// Each name's value over all ranks, which empties the aggregator. A collective.
    pub(crate) fn compute(&mut self, mesh: &Mesh) -> Result<BTreeMap<String, f64>, Error> {
        let merged = self.merged(mesh)?;
        let mut values = BTreeMap::new();
        for (name, Part { mean, metrics }) in &merged.0 {
            let value = || match self.totals.get(name).and_then(|total| total.merge) {
                _ if metrics.is_empty() => Ok((!mean.is_empty()).then(|| mean.compute())),
                _ if !mean.is_empty() => bail!("it is both logged and tracked; give each a name of its own"),
                merge => merge.map(|merge| Ok(merge(metrics)?.value())).transpose(),
            };
            values.extend(
                guard_hook(|| format!("the metric `{name}`"), value)?.map(|value| (name.clone(), value)),
            );
        }
        // Only a rank that tracked a metric knows its type, so it tells the others the value.
        if merged.0.values().any(|part| !part.metrics.is_empty()) {
            values = mesh.gather(values)?.into_iter().rev().flatten().collect();
        }
        for (name, part) in merged.0.iter().filter(|_| mesh.is_elastic()) {
            if !part.metrics.is_empty() && !values.contains_key(name) {
                mesh.warn(format_args!(
                    "`{name}` has no value, since every rank that tracked it has been lost"
                ));
            }
        }
        self.clear();
        Ok(values)
    }
}
