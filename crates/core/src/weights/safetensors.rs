//! Safetensors files, read and written a tensor at a time.
//!
//! burn-store's writer only takes a whole module and a path, and the safetensors crate's cannot fail on a
//! tensor. burn-store's reader maps the file, whose pages then count as memory beside the loaded weights.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::store::{bridge, burn_pack};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{BoolStore, Bytes, DType, Shape};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::fs::file_size;

const LARGEST_HEADER: u64 = 100_000_000;
/// The format has no quantized types. Such a tensor is stored as bytes, and described under this prefix
/// and its name in the header's metadata.
const QUANTIZED: &str = "quantized/";

const TYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::BOOL),
];

#[derive(Serialize, Deserialize)]
struct Quantized {
    scheme: QuantScheme,
    shape: Vec<usize>,
}

/// Writes equal tensors as equal bytes.
pub(crate) fn encode(tensors: Vec<burn_pack::Tensor>, out: &mut dyn Write) -> io::Result<()> {
    encode_with(tensors, BTreeMap::new(), out)
}

/// The same, with the mark that transformers requires of a file in PyTorch's layouts.
pub(super) fn encode_for_pytorch(tensors: Vec<burn_pack::Tensor>, out: &mut dyn Write) -> io::Result<()> {
    encode_with(tensors, [("format".to_owned(), "pt".to_owned())].into(), out)
}

fn encode_with(
    mut tensors: Vec<burn_pack::Tensor>,
    mut metadata: BTreeMap<String, String>,
    out: &mut dyn Write,
) -> io::Result<()> {
    // The widest types go first, so that every tensor is aligned.
    tensors.sort_by_key(|tensor| (Reverse(stored(tensor.dtype).size()), tensor.name.clone()));
    let mut header = BTreeMap::new();
    let mut offset = 0;
    for tensor in &tensors {
        let (dtype, mut shape) = (stored(tensor.dtype), tensor.shape.to_vec());
        if let DType::QFloat(scheme) = tensor.dtype {
            let shape = std::mem::replace(&mut shape, vec![tensor.byte_len()]);
            let description = serde_json::to_string(&Quantized { scheme, shape })?;
            metadata.insert(format!("{QUANTIZED}{}", tensor.name), description);
        }
        let end = offset + shape.iter().product::<usize>() * dtype.size();
        let (_, dtype) = TYPES.iter().find(|(own, _)| *own == dtype).expect("every stored type is listed");
        header
            .insert(&*tensor.name, json!({ "data_offsets": [offset, end], "dtype": dtype, "shape": shape }));
        offset = end;
    }
    if !metadata.is_empty() {
        header.insert("__metadata__", json!(metadata));
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for tensor in tensors {
        let dtype =
            if matches!(tensor.dtype, DType::QFloat(_)) { tensor.dtype } else { stored(tensor.dtype) };
        out.write_all(bridge::into_data(tensor).map_err(io::Error::other)?.convert_dtype(dtype).as_bytes())?;
    }
    Ok(())
}

fn stored(dtype: DType) -> DType {
    match dtype {
        // Some devices keep a boolean in four bytes; the format has one.
        DType::Bool(_) => DType::Bool(BoolStore::Native),
        DType::Flex32 => DType::F32,
        DType::QFloat(_) => DType::U8,
        other => other,
    }
}

pub(crate) fn decode(bytes: Vec<u8>) -> Result<Vec<burn_pack::Tensor>> {
    list(bytes.len() as u64, Cursor::new(bytes))
}

/// Reads the header. The tensors keep the file open, and read their bytes when they are used.
pub(super) fn open(path: &Path) -> Result<Vec<burn_pack::Tensor>> {
    list(file_size(path)?, File::open(path)?)
}

/// The same for any reader of so many bytes.
pub(crate) fn list(size: u64, mut file: impl Read + Seek + Send + 'static) -> Result<Vec<burn_pack::Tensor>> {
    let (header, start) = read_header(size, &mut file)?;
    let file = Arc::new(Mutex::new(file));
    let describe = |name: String| {
        let info = header.info(&name).expect("the header lists it");
        let (dtype, shape) = type_and_shape(&header, &name, info).with_context(|| format!("`{name}`"))?;
        let (file, (first, end)) = (file.clone(), info.data_offsets);
        let read = move || {
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            let bytes = file.seek(SeekFrom::Start(start + first as u64));
            let bytes = bytes.and_then(|_| read_aligned(&mut *file, end - first, stored(dtype).size()));
            bytes.map_err(|cause| burn_pack::Error::IoError(cause.to_string()))
        };
        Ok(burn_pack::Tensor::deferred(name, dtype, shape, None, end - first, read))
    };
    let mut names = header.offset_keys();
    names.sort();
    names.into_iter().map(describe).collect()
}

/// The header, and where the tensors begin.
fn read_header(size: u64, file: &mut impl Read) -> Result<(Metadata, u64)> {
    let broken = |cause: &dyn std::fmt::Display| anyhow!("it is not a whole safetensors file ({cause})");
    let mut first = [0; 8];
    file.read_exact(&mut first).map_err(|_| broken(&format!("it has only {size} bytes")))?;
    let length = u64::from_le_bytes(first);
    if length > LARGEST_HEADER.min(size - 8) {
        match &first {
            [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
                bail!("it is a `torch.save` archive; save it with `safetensors.torch.save_file`")
            }
            b"version " => bail!("it is a Git LFS pointer and not the file; run `git lfs pull`"),
            _ => return Err(broken(&"its header's length is out of range")),
        }
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|cause| broken(&cause))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(size == expected, broken(&format!("it has {size} bytes, and its header says {expected}")));
    Ok((header, 8 + length))
}

fn type_and_shape(header: &Metadata, name: &str, info: &TensorInfo) -> Result<(DType, Shape)> {
    let description = header.metadata().as_ref().and_then(|all| all.get(&format!("{QUANTIZED}{name}")));
    if let Some(description) = description {
        let Quantized { scheme, shape } = serde_json::from_str(description)?;
        return Ok((DType::QFloat(scheme), shape.into()));
    }
    let known = TYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
    let (dtype, _) = known.with_context(|| format!("burn has no type {}; save it as bf16", info.dtype))?;
    Ok((*dtype, info.shape.clone().into()))
}

/// Reads into a vector of the elements' width, which a device on the host can then use with no copy.
fn read_aligned(file: &mut dyn Read, length: usize, width: usize) -> io::Result<Bytes> {
    fn read<T: bytemuck::Pod + Send + Sync>(file: &mut dyn Read, length: usize) -> io::Result<Bytes> {
        let mut elements = vec![T::zeroed(); length / size_of::<T>()];
        file.read_exact(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(Bytes::from_elems(elements))
    }
    match width {
        8 => read::<u64>(file, length),
        4 => read::<u32>(file, length),
        2 => read::<u16>(file, length),
        _ => read::<u8>(file, length),
    }
}
