//! Safetensors files.
//!
//! burn-store reads them. Its writer only takes a whole module and a path, and the safetensors crate's
//! cannot fail on a tensor; this one streams any tensors through a checksum, one in memory at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::anyhow;
use burn::store::{ModuleStore, SafetensorsStore, bridge, burn_pack};
use burn::tensor::{BoolStore, DType};
use serde_json::json;

/// Writes equal tensors as equal bytes.
pub(crate) fn encode(mut tensors: Vec<burn_pack::Tensor>, out: &mut dyn Write) -> io::Result<()> {
    // The widest types go first, so that every tensor is aligned.
    tensors.sort_by_key(|tensor| (Reverse(stored(tensor.dtype).size()), tensor.name.clone()));
    let mut header = BTreeMap::new();
    let mut offset = 0;
    for tensor in &tensors {
        let end = offset + tensor.shape.num_elements() * stored(tensor.dtype).size();
        let entry = json!({ "data_offsets": [offset, end], "dtype": dtype_name(tensor)?, "shape": tensor.shape.to_vec() });
        header.insert(&tensor.name, entry);
        offset = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for tensor in tensors {
        let dtype = stored(tensor.dtype);
        out.write_all(bridge::into_data(tensor).map_err(io::Error::other)?.convert_dtype(dtype).as_bytes())?;
    }
    Ok(())
}

pub(crate) fn decode(bytes: Vec<u8>) -> anyhow::Result<Vec<burn_pack::Tensor>> {
    let mut store = SafetensorsStore::from_bytes(Some(bytes));
    let tensors =
        store.get_all_tensors().map_err(|cause| anyhow!("it is not a whole safetensors file ({cause})"))?;
    Ok(tensors.values().cloned().collect())
}

/// Some devices keep a boolean in four bytes; the format has one.
fn stored(dtype: DType) -> DType {
    if dtype.is_bool() { DType::Bool(BoolStore::Native) } else { dtype }
}

fn dtype_name(tensor: &burn_pack::Tensor) -> io::Result<&'static str> {
    Ok(match tensor.dtype {
        DType::F64 => "F64",
        DType::F32 | DType::Flex32 => "F32",
        DType::F16 => "F16",
        DType::BF16 => "BF16",
        DType::I64 => "I64",
        DType::I32 => "I32",
        DType::I16 => "I16",
        DType::I8 => "I8",
        DType::U64 => "U64",
        DType::U32 => "U32",
        DType::U16 => "U16",
        DType::U8 => "U8",
        DType::Bool(_) => "BOOL",
        DType::QFloat(_) => {
            return Err(io::Error::other(format!(
                "`{}` is quantized, which safetensors cannot hold",
                tensor.name
            )));
        }
    })
}
