//! Stands in for the frozen weights that a checkpoint leaves out.

use std::collections::BTreeMap;

use burn::store::burn_pack;
use sha2::{Digest, Sha256};

use super::safetensors::encode;

/// By burn-store's names.
pub(crate) type Fingerprints = BTreeMap<String, String>;

/// The SHA-256 of a safetensors file that holds only this tensor, under an empty name.
pub(crate) fn fingerprint(tensor: &burn_pack::Tensor) -> Result<String, String> {
    let (mut nameless, mut hash) = (tensor.clone(), Sha256::new());
    nameless.name.clear();
    encode(vec![nameless], &mut hash).map_err(|cause| format!("cannot read `{}`: {cause}", tensor.name))?;
    Ok(format!("{:x}", hash.finalize()))
}

/// Checks that a model has the very weights that a checkpoint has `omitted`.
pub(crate) fn require_same_base(omitted: &Fingerprints, model: &Fingerprints) -> Result<(), String> {
    let Some((name, _)) = omitted.iter().find(|(name, saved)| model.get(*name) != Some(saved)) else {
        return Ok(());
    };
    let fault = if model.contains_key(name) { "has other values for" } else { "has no" };
    Err(format!(
        "it leaves out the frozen weights that it was trained on, and this model {fault} `{name}`; build the \
         model from the same base"
    ))
}
