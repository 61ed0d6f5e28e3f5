//! A plugin's devices, and the buffers and programs on them.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn::tensor::{BoolStore, DType, Shape, TensorData};

use super::options::{self, Settings};
use super::plugin::{Owned, Plugin, text};
use super::sys::{self, Handle};

pub(crate) struct Client(Owned<sys::Client_Destroy>);

#[derive(Clone)]
pub(crate) struct Buffer(Arc<Owned<sys::Buffer_Destroy>>);

pub(crate) struct Executable {
    owned: Owned<sys::LoadedExecutable_Destroy>,
    outputs: usize,
    is_portable: bool,
}

/// Signals that some work has finished.
pub(crate) struct Event(Owned<sys::Event_Destroy>);

impl Event {
    pub(crate) fn wait(self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { self.0.plugin.call(sys::Event_Await { event: self.0.handle, ..Default::default() }) }
            .map(drop)
    }
}

pub(crate) fn element_type(dtype: DType) -> Option<c_int> {
    Some(match dtype {
        DType::Bool(BoolStore::Native | BoolStore::U8) => sys::PRED,
        DType::I8 => sys::S8,
        DType::I16 => sys::S16,
        DType::I32 => sys::S32,
        DType::I64 => sys::S64,
        DType::U8 => sys::U8,
        DType::U16 => sys::U16,
        DType::U32 => sys::U32,
        DType::U64 => sys::U64,
        DType::F16 => sys::F16,
        DType::BF16 => sys::BF16,
        DType::F32 => sys::F32,
        DType::F64 => sys::F64,
        _ => return None,
    })
}

impl Client {
    /// It must outlive its buffers and executables.
    pub(crate) fn new(plugin: Plugin, settings: &Settings) -> Result<Self> {
        let options = options::named_values(settings);
        let call = sys::Client_Create {
            create_options: options.as_ptr(),
            num_options: options.len(),
            ..Default::default()
        };
        // SAFETY: the options outlive the call.
        Ok(Self(Owned::new(plugin, unsafe { plugin.call(call) }?.client)))
    }

    pub(crate) fn is_cpu(&self) -> Result<bool> {
        // SAFETY: the client is live, and owns the name.
        unsafe {
            let call = self
                .0
                .plugin
                .call(sys::Client_PlatformName { client: self.0.handle, ..Default::default() })?;
            Ok(text(call.platform_name, call.platform_name_size) == "cpu")
        }
    }

    pub(crate) fn device_count(&self) -> Result<usize> {
        Ok(self.devices()?.len())
    }

    fn devices(&self) -> Result<&[Handle]> {
        let call = sys::Client_AddressableDevices { client: self.0.handle, ..Default::default() };
        // SAFETY: the client is live, and owns the list. An empty list may be null.
        unsafe {
            let call = self.0.plugin.call(call)?;
            Ok(match call.num_addressable_devices {
                0 => &[],
                count => std::slice::from_raw_parts(call.addressable_devices, count),
            })
        }
    }

    /// The allocator's figures, under the names that they have on the other GPUs. The CPU plugin has none.
    pub(crate) fn memory_stats(&self, device: usize) -> Result<Vec<(String, f64)>> {
        let call = sys::Device_MemoryStats { device: self.devices()?[device], ..Default::default() };
        // SAFETY: the client owns the device.
        let stats = unsafe { self.0.plugin.call(call) }?;
        let figures = [
            ("used_bytes", stats.bytes_in_use, true),
            ("peak_used_bytes", stats.peak_bytes_in_use, stats.peak_bytes_in_use_is_set),
            ("reserved_bytes", stats.pool_bytes, stats.pool_bytes_is_set),
            ("limit_bytes", stats.bytes_limit, stats.bytes_limit_is_set),
        ];
        Ok(figures
            .into_iter()
            .filter(|it| it.2)
            .map(|(name, bytes, _)| (name.to_owned(), bytes as f64))
            .collect())
    }

    fn id_of(&self, device: usize) -> Result<u64> {
        let (plugin, device) = (self.0.plugin, self.devices()?[device]);
        // SAFETY: the client owns the device and its description.
        let id = unsafe {
            let sys::Device_GetDescription { device_description, .. } =
                plugin.call(sys::Device_GetDescription { device, ..Default::default() })?;
            plugin.call(sys::DeviceDescription_Id { device_description, ..Default::default() })?.id
        };
        Ok(id.try_into()?)
    }

    /// Compiles StableHLO whose `main` has this many `outputs`, for a replica on each of `devices`. With
    /// none, the executable runs alone on any.
    pub(crate) fn compile(
        &self,
        module: &str,
        outputs: usize,
        devices: Option<&[usize]>,
    ) -> Result<Executable> {
        let ids = devices
            .map(|devices| devices.iter().map(|&device| self.id_of(device)).collect::<Result<Vec<_>>>());
        let options = ids.transpose()?.map_or_else(options::portable, |ids| options::replicated(&ids));
        let program = options::program(module);
        let call = sys::Client_Compile {
            client: self.0.handle,
            program: &raw const program,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the program and the options outlive the call.
        let owned = Owned::new(self.0.plugin, unsafe { self.0.plugin.call(call) }?.executable);
        Ok(Executable { owned, outputs, is_portable: devices.is_none() })
    }

    /// Starts a run with each device's inputs, and returns each device's outputs and the run's end there. Only
    /// a buffer that has no clone is donated, so a checkpoint that is being written needs no other program.
    pub(crate) fn execute(
        &self,
        executable: &Executable,
        inputs: &[(usize, Vec<Buffer>)],
    ) -> Result<(Vec<Vec<Buffer>>, Vec<Event>)> {
        let handles =
            |(_, list): &(_, Vec<Buffer>)| Vec::from_iter(list.iter().map(|buffer| buffer.0.handle));
        let arguments: Vec<_> = inputs.iter().map(handles).collect();
        assert!(
            arguments.iter().all(|list| list.len() == arguments[0].len()),
            "replicas take as many inputs"
        );
        let mut outputs = vec![vec![ptr::null_mut(); executable.outputs]; inputs.len()];
        let mut events = vec![ptr::null_mut(); inputs.len()];
        let argument_lists: Vec<_> = arguments.iter().map(Vec::as_ptr).collect();
        let output_lists: Vec<_> = outputs.iter_mut().map(Vec::as_mut_ptr).collect();
        let is_kept = |&index: &usize| inputs.iter().any(|(_, list)| Arc::strong_count(&list[index].0) > 1);
        let kept: Vec<_> = (0..arguments[0].len()).filter(is_kept).map(|index| index as i64).collect();
        let mut options = sys::ExecuteOptions {
            non_donatable_input_indices: kept.as_ptr(),
            num_non_donatable_input_indices: kept.len(),
            ..Default::default()
        };
        let call = sys::LoadedExecutable_Execute {
            executable: executable.owned.handle,
            options: &raw mut options,
            argument_lists: argument_lists.as_ptr(),
            num_devices: inputs.len(),
            num_args: arguments[0].len(),
            output_lists: output_lists.as_ptr(),
            device_complete_events: events.as_mut_ptr(),
            execute_device: if executable.is_portable {
                self.devices()?[inputs[0].0]
            } else {
                ptr::null_mut()
            },
            ..Default::default()
        };
        // SAFETY: each list has the length that the call or the executable gives it, and outlives the call.
        unsafe { self.0.plugin.call(call) }?;
        let outputs =
            outputs.into_iter().map(|list| list.into_iter().map(|buffer| self.buffer(buffer)).collect());
        Ok((outputs.collect(), events.into_iter().map(|event| self.event(event)).collect()))
    }

    pub(crate) fn upload(&self, data: &TensorData, device: usize) -> Result<Buffer> {
        let dims: Vec<_> = data.shape().iter().map(|&size| size as i64).collect();
        let dtype = data.dtype();
        let call = sys::Client_BufferFromHostBuffer {
            client: self.0.handle,
            data: data.as_bytes().as_ptr(),
            r#type: element_type(dtype).with_context(|| format!("XLA has no type like {dtype:?}"))?,
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            host_buffer_semantics: sys::COPIED_DURING_CALL,
            device: self.devices()?[device],
            ..Default::default()
        };
        // SAFETY: a `TensorData` holds all the bytes of its shape and type.
        let call = unsafe { self.0.plugin.call(call) }?;
        drop(self.event(call.done_with_host_buffer));
        Ok(self.buffer(call.buffer))
    }

    pub(crate) fn download(&self, buffer: &Buffer, shape: &Shape, dtype: DType) -> Result<TensorData> {
        // A TPU may keep the dimensions in another order, and would hand them back in that.
        let row_major: Vec<_> = (0..shape.len() as i64).rev().collect();
        let tiled = sys::Buffer_MemoryLayout_Tiled {
            minor_to_major: row_major.as_ptr(),
            minor_to_major_size: row_major.len(),
            ..Default::default()
        };
        let mut layout = sys::Buffer_MemoryLayout { tiled, r#type: sys::TILED, ..Default::default() };
        let mut bytes = vec![0; shape.num_elements() * dtype.size()];
        let call = sys::Buffer_ToHostBuffer {
            src: buffer.0.handle,
            host_layout: &raw mut layout,
            dst: bytes.as_mut_ptr(),
            dst_size: bytes.len(),
            ..Default::default()
        };
        // SAFETY: the plugin checks `dst_size`, and is done with the bytes when the event comes.
        self.event(unsafe { self.0.plugin.call(call) }?.event).wait()?;
        Ok(TensorData::from_bytes_vec(bytes, shape.clone(), dtype))
    }

    pub(crate) fn copy(&self, buffer: &Buffer, device: usize) -> Result<Buffer> {
        let dst_device = self.devices()?[device];
        let call = sys::Buffer_CopyToDevice { buffer: buffer.0.handle, dst_device, ..Default::default() };
        // SAFETY: both handles are live.
        Ok(self.buffer(unsafe { self.0.plugin.call(call) }?.dst_buffer))
    }

    fn buffer(&self, handle: Handle) -> Buffer {
        Buffer(Arc::new(Owned::new(self.0.plugin, handle)))
    }

    fn event(&self, handle: Handle) -> Event {
        Event(Owned::new(self.0.plugin, handle))
    }
}
