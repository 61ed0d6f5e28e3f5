//! The part of PJRT's C interface that Fulmen calls. A test holds every layout and number to the header.
#![allow(non_camel_case_types, reason = "the names are the header's, less `PJRT_` and `_Args`")]

use std::ffi::{c_int, c_void};

/// The version whose header these definitions follow. Later minor versions only append.
pub(super) const VERSION: (c_int, c_int) = (0, 81);

/// Something that the plugin owns.
pub(super) type Handle = *mut c_void;
/// It returns an error, or null.
pub(super) type Function = unsafe extern "C" fn(arguments: *mut c_void) -> Handle;

/// The arguments, in and out, of the function at `INDEX` in the plugin's table.
pub(super) trait Call {
    const INDEX: usize;
}

macro_rules! interface {
    (
        constants { $($constant:ident = $value:literal: $c_constant:ident;)* }
        structs { $($name:ident $(@ $index:literal)? { $($field:ident: $type:ty),* $(,)? })* }
    ) => {
        $(pub(super) const $constant: c_int = $value;)*
        $(
            #[repr(C)]
            pub(super) struct $name {
                pub(super) struct_size: usize,
                pub(super) extension_start: Handle,
                $(pub(super) $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a bool or a raw pointer, or a struct of those.
                    Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }

            $(impl Call for $name {
                const INDEX: usize = $index;
            })?
        )*

        /// C expressions, each with the value that it has here.
        #[cfg(test)]
        fn claims() -> Vec<(String, usize)> {
            let mut claims = vec![$((stringify!($c_constant).to_owned(), $value)),*];
            $(
                let name = stringify!($name);
                let slot = None$(.or(Some($index)))?.map(|index: usize| size_of::<Api>() + index * size_of::<Function>());
                claims.extend(slot.map(|slot| (format!("offsetof(PJRT_Api, PJRT_{name})"), slot)));
                let c_name = format!("PJRT_{name}{}", slot.map_or("", |_| "_Args"));
                // The table of functions follows the fields of `Api`.
                claims.extend((name != "Api").then(|| (format!("sizeof({c_name})"), size_of::<$name>())));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    claims.push((format!("offsetof({c_name}, {field})"), std::mem::offset_of!($name, $field)));
                    claims.push((format!("sizeof((({c_name}*)0)->{field})"), size_of::<$type>()));
                )*
            )*
            claims
        }
    };
}

interface! {
    constants {
        RESOURCE_EXHAUSTED = 8: PJRT_Error_Code_RESOURCE_EXHAUSTED;
        NAMED_STRING = 0: PJRT_NamedValue_kString;
        NAMED_INT64 = 1: PJRT_NamedValue_kInt64;
        NAMED_INT64_LIST = 2: PJRT_NamedValue_kInt64List;
        NAMED_FLOAT = 3: PJRT_NamedValue_kFloat;
        NAMED_BOOL = 4: PJRT_NamedValue_kBool;
        PROFILER = 1: PJRT_Extension_Type_Profiler;
        COPIED_DURING_CALL = 0: PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
        TILED = 0: PJRT_Buffer_MemoryLayout_Type_Tiled;
        PRED = 1: PJRT_Buffer_Type_PRED;
        S8 = 2: PJRT_Buffer_Type_S8;
        S16 = 3: PJRT_Buffer_Type_S16;
        S32 = 4: PJRT_Buffer_Type_S32;
        S64 = 5: PJRT_Buffer_Type_S64;
        U8 = 6: PJRT_Buffer_Type_U8;
        U16 = 7: PJRT_Buffer_Type_U16;
        U32 = 8: PJRT_Buffer_Type_U32;
        U64 = 9: PJRT_Buffer_Type_U64;
        F16 = 10: PJRT_Buffer_Type_F16;
        F32 = 11: PJRT_Buffer_Type_F32;
        F64 = 12: PJRT_Buffer_Type_F64;
        BF16 = 13: PJRT_Buffer_Type_BF16;
    }
    structs {
        Api { pjrt_api_version: Api_Version }
        Api_Version { major_version: c_int, minor_version: c_int }
        NamedValue { name: *const u8, name_size: usize, r#type: c_int, int64_value: i64, value_size: usize }
        Program { code: *const u8, code_size: usize, format: *const u8, format_size: usize }
        Buffer_MemoryLayout { tiled: Buffer_MemoryLayout_Tiled, r#type: c_int }
        Buffer_MemoryLayout_Tiled {
            minor_to_major: *const i64, minor_to_major_size: usize,
            tile_dims: *const i64, tile_dim_sizes: *const usize, num_tiles: usize,
        }
        ExecuteOptions {
            send_callbacks: Handle, recv_callbacks: Handle, num_send_ops: usize, num_recv_ops: usize,
            launch_id: c_int, non_donatable_input_indices: *const i64, num_non_donatable_input_indices: usize,
            context: Handle, call_location: *const u8,
            num_tasks: usize, task_ids: *const c_int, incarnation_ids: *const i64,
        }

        Error_Destroy @ 0 { error: Handle }
        Error_Message @ 1 { error: Handle, message: *const u8, message_size: usize }
        Error_GetCode @ 2 { error: Handle, code: c_int }
        Plugin_Initialize @ 3 {}
        Plugin_Attributes @ 4 { attributes: *const NamedValue, num_attributes: usize }
        Event_Destroy @ 5 { event: Handle }
        Event_Await @ 8 { event: Handle }
        Client_Create @ 10 {
            create_options: *const NamedValue, num_options: usize,
            kv_get_callback: Handle, kv_get_user_arg: Handle, kv_put_callback: Handle, kv_put_user_arg: Handle,
            client: Handle, kv_try_get_callback: Handle, kv_try_get_user_arg: Handle,
        }
        Client_Destroy @ 11 { client: Handle }
        Client_PlatformName @ 12 { client: Handle, platform_name: *const u8, platform_name_size: usize }
        Client_AddressableDevices @ 16 {
            client: Handle, addressable_devices: *const Handle, num_addressable_devices: usize,
        }
        Client_Compile @ 20 {
            client: Handle, program: *const Program, compile_options: *const u8, compile_options_size: usize,
            executable: Handle,
        }
        Client_BufferFromHostBuffer @ 22 {
            client: Handle, data: *const u8, r#type: c_int, dims: *const i64, num_dims: usize,
            byte_strides: *const i64, num_byte_strides: usize, host_buffer_semantics: c_int,
            device: Handle, memory: Handle, device_layout: Handle, done_with_host_buffer: Handle, buffer: Handle,
        }
        DeviceDescription_Id @ 23 { device_description: Handle, id: c_int }
        Device_GetDescription @ 29 { device: Handle, device_description: Handle }
        Device_MemoryStats @ 34 {
            device: Handle, bytes_in_use: i64, peak_bytes_in_use: i64, peak_bytes_in_use_is_set: bool,
            num_allocs: i64, num_allocs_is_set: bool, largest_alloc_size: i64, largest_alloc_size_is_set: bool,
            bytes_limit: i64, bytes_limit_is_set: bool, bytes_reserved: i64, bytes_reserved_is_set: bool,
            peak_bytes_reserved: i64, peak_bytes_reserved_is_set: bool,
            bytes_reservable_limit: i64, bytes_reservable_limit_is_set: bool,
            largest_free_block_bytes: i64, largest_free_block_bytes_is_set: bool,
            pool_bytes: i64, pool_bytes_is_set: bool, peak_pool_bytes: i64, peak_pool_bytes_is_set: bool,
        }
        Executable_Destroy @ 40 { executable: Handle }
        LoadedExecutable_Destroy @ 50 { executable: Handle }
        LoadedExecutable_Execute @ 55 {
            executable: Handle, options: *mut ExecuteOptions,
            argument_lists: *const *const Handle, num_devices: usize, num_args: usize,
            output_lists: *const *mut Handle, device_complete_events: *mut Handle, execute_device: Handle,
        }
        Buffer_Destroy @ 58 { buffer: Handle }
        Buffer_CopyToDevice @ 69 { buffer: Handle, dst_device: Handle, dst_buffer: Handle }
        Buffer_ToHostBuffer @ 70 {
            src: Handle, host_layout: *mut Buffer_MemoryLayout, dst: *mut u8, dst_size: usize, event: Handle,
        }
        TopologyDescription_Create @ 82 {
            topology_name: *const u8, topology_name_size: usize,
            create_options: *const NamedValue, num_options: usize, topology: Handle,
        }
        TopologyDescription_Destroy @ 83 { topology: Handle }
        Compile @ 89 {
            topology: Handle, program: *const Program, compile_options: *const u8, compile_options_size: usize,
            client: Handle, executable: Handle,
        }
        Executable_GetCompiledMemoryStats @ 96 {
            executable: Handle, generated_code_size_in_bytes: i64, argument_size_in_bytes: i64,
            output_size_in_bytes: i64, alias_size_in_bytes: i64, temp_size_in_bytes: i64,
            host_generated_code_size_in_bytes: i64, host_argument_size_in_bytes: i64,
            host_output_size_in_bytes: i64, host_alias_size_in_bytes: i64, host_temp_size_in_bytes: i64,
            peak_memory_in_bytes: i64,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::PathBuf;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn every_layout_matches_the_header_beside_the_plugin() {
        let plugin = PathBuf::from(std::env::var_os(crate::PLUGIN_VARIABLE).expect("a plugin is named"));
        let version = [("PJRT_API_MAJOR", VERSION.0), ("PJRT_API_MINOR", VERSION.1)];
        let claims =
            version.map(|(name, number)| (name.to_owned(), number as usize)).into_iter().chain(claims());
        let mut compiler = Command::new("cc");
        compiler
            .args(["-fsyntax-only", "-xc", "-", "-include"])
            .arg(plugin.with_file_name("include/pjrt_c_api.h"));
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        let source = compiler.stdin.as_mut().unwrap();
        for (expression, value) in claims {
            writeln!(source, "_Static_assert({expression} == {value}, \"{expression} is not {value}\");")
                .unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
