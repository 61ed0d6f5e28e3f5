//! One pass of a traced function, and how it is put on a tape again.

use anyhow::{Result, bail};
use burn::tensor::TensorData;
use burn_ir::{IrVisitorMut, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_router::{RouterClient, RouterTensor};

use crate::router::Client;
use crate::{HashMap, name_of};

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every item is the large one")]
pub(crate) enum Item {
    Operation(OperationIr),
    Upload(TensorId, TensorData),
    /// The index of a seed, among those of a replay.
    Seed(usize),
    /// One that the function itself sets.
    OwnSeed(u64),
}

impl Item {
    pub(crate) fn outputs(&self) -> Vec<TensorId> {
        match self {
            Self::Operation(operation) => operation.outputs().map(|output| output.id).collect(),
            Self::Upload(id, _) => vec![*id],
            Self::Seed(_) | Self::OwnSeed(_) => Vec::new(),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        // Printed, a scalar that is NaN equals itself.
        self == other || (matches!(self, Self::Operation(_)) && format!("{self:?}") == format!("{other:?}"))
    }
}

/// Its tensors are numbered from 0, the inputs first.
pub(crate) struct Pass {
    items: Vec<Item>,
    tensors: usize,
    pub(crate) outputs: Vec<TensorIr>,
}

/// Renames tensors. None is consumed, since a replay lets go of its own at the end.
struct Rename<F>(F);

impl<F: FnMut(&TensorIr) -> TensorId> IrVisitorMut for Rename<F> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        (tensor.id, tensor.status) = (self.0(tensor), TensorStatus::ReadOnly);
    }
}

impl Pass {
    pub(crate) fn new(inputs: &[TensorId], mut items: Vec<Item>, mut outputs: Vec<TensorIr>) -> Result<Self> {
        let known = Vec::from_iter(inputs.iter().copied().chain(items.iter().flat_map(Item::outputs)));
        let numbers = HashMap::from_iter(known.iter().copied().zip((0..).map(TensorId::new)));
        let mut unknown = None;
        let mut rename = Rename(|tensor: &TensorIr| {
            numbers.get(&tensor.id).copied().unwrap_or_else(|| unknown.insert(tensor.clone()).id)
        });
        for item in &mut items {
            match item {
                Item::Operation(operation) => operation.visit_mut(&mut rename),
                Item::Upload(id, _) => *id = numbers[id],
                Item::Seed(_) | Item::OwnSeed(_) => {}
            }
        }
        outputs.iter_mut().for_each(|output| rename.visit_tensor_mut(output));
        if let Some(TensorIr { shape, .. }) = unknown {
            bail!(
                "it uses a tensor of shape {shape} that is neither a parameter nor an input; pass it as an input, \
                 or make it a frozen `Param`"
            );
        }
        Ok(Self { items, tensors: known.len(), outputs })
    }

    /// Says where `other` first differs, if it does.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        match self.items.iter().zip(&other.items).find(|(own, other)| !own.is_same(other)) {
            Some((_, Item::Operation(operation))) => Some(format!("at `{}`", name_of(operation))),
            Some((_, Item::Upload(_, data))) => Some(format!("at host data of shape {}", data.shape())),
            Some((_, Item::Seed(_) | Item::OwnSeed(_))) => Some("at a seed".to_owned()),
            None => (self.items.len() != other.items.len() || self.outputs != other.outputs)
                .then(|| "at its end".to_owned()),
        }
    }

    /// On the server's thread.
    pub(crate) fn replay(
        &self,
        client: &Client,
        inputs: &[RouterTensor<Client>],
        seeds: &[u64],
    ) -> Vec<RouterTensor<Client>> {
        let mut ids = Vec::from_iter(inputs.iter().map(RouterTensor::id));
        ids.resize_with(self.tensors, || client.create_empty_handle());
        let number = |id: TensorId| id.value() as usize;

        // An output may be an input or another output, and must then share its count of handles.
        let mut handles = Vec::from_iter(inputs.iter().cloned().map(Some));
        handles.resize(self.tensors, None);
        let output = |TensorIr { id, shape, dtype, .. }: &TensorIr| {
            let new = || RouterTensor::new(ids[number(*id)], shape.clone(), *dtype, client.clone());
            handles[number(*id)].get_or_insert_with(new).clone()
        };
        let outputs = self.outputs.iter().map(output).collect();

        let (mut recorder, device) = (client.recorder(), client.index());
        for item in &self.items {
            match item.clone() {
                Item::Operation(mut operation) => {
                    operation.visit_mut(&mut Rename(|tensor: &TensorIr| ids[number(tensor.id)]));
                    recorder.record(device, operation);
                }
                Item::Upload(id, data) => recorder.create(device, ids[number(id)], data),
                Item::Seed(index) => recorder.tape(device).seed(seeds[index]),
                Item::OwnSeed(seed) => recorder.tape(device).seed(seed),
            }
        }
        ids.iter()
            .zip(&handles)
            .filter(|(_, handle)| handle.is_none())
            .for_each(|(&id, _)| recorder.release(id));
        recorder.flush_if_long(device);
        drop(recorder);
        outputs
    }
}
