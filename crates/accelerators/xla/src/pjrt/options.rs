//! What a client takes, and what a compile takes: the program, and XLA's `CompileOptionsProto`, of which a few fields
//! suffice.

use prost::Message;

use super::sys;

/// The value of an option of a client or a topology.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Setting {
    Text(String),
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Flag(bool),
}

pub(crate) type Settings = Vec<(&'static str, Setting)>;

/// They point into `settings`.
pub(super) fn named_values(settings: &Settings) -> Vec<sys::NamedValue> {
    let named = |(name, setting): &(&str, Setting)| {
        // The value is a union, and every host of a plugin is little-endian.
        let (r#type, int64_value, value_size) = match setting {
            Setting::Text(text) => (sys::NAMED_STRING, text.as_ptr().expose_provenance() as i64, text.len()),
            Setting::Integer(value) => (sys::NAMED_INT64, *value, 1),
            Setting::Integers(all) => {
                (sys::NAMED_INT64_LIST, all.as_ptr().expose_provenance() as i64, all.len())
            }
            Setting::Float(value) => (sys::NAMED_FLOAT, value.to_bits().into(), 1),
            Setting::Flag(value) => (sys::NAMED_BOOL, (*value).into(), 1),
        };
        sys::NamedValue {
            name: name.as_ptr(),
            name_size: name.len(),
            r#type,
            int64_value,
            value_size,
            ..Default::default()
        }
    };
    settings.iter().map(named).collect()
}

/// It points into `module`.
pub(super) fn program(module: &str) -> sys::Program {
    const FORMAT: &str = "mlir";
    sys::Program {
        code: module.as_ptr(),
        code_size: module.len(),
        format: FORMAT.as_ptr(),
        format_size: FORMAT.len(),
        ..Default::default()
    }
}

/// For a program that any one device can run.
pub(super) fn portable() -> Vec<u8> {
    compile_options(1, None)
}

/// For a program with a replica on each of the devices that have these ids.
pub(super) fn replicated(ids: &[u64]) -> Vec<u8> {
    let (replica_count, devices) =
        (ids.len() as u64, ComputationDevices { replica_device_ids: ids.to_vec() });
    let assignment =
        DeviceAssignment { replica_count, computation_count: 1, computation_devices: vec![devices] };
    compile_options(replica_count, Some(assignment))
}

fn compile_options(num_replicas: u64, device_assignment: Option<DeviceAssignment>) -> Vec<u8> {
    let compile_portable_executable = device_assignment.is_none();
    let build = BuildOptions { device_ordinal: -1, num_replicas, num_partitions: 1, device_assignment };
    CompileOptions { executable_build_options: Some(build), compile_portable_executable }.encode_to_vec()
}

#[derive(Message)]
struct CompileOptions {
    #[prost(message, optional, tag = "3")]
    executable_build_options: Option<BuildOptions>,
    #[prost(bool, tag = "4")]
    compile_portable_executable: bool,
}

#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(uint64, tag = "4")]
    num_replicas: u64,
    #[prost(uint64, tag = "5")]
    num_partitions: u64,
    #[prost(message, optional, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(uint64, tag = "1")]
    replica_count: u64,
    #[prost(uint64, tag = "2")]
    computation_count: u64,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevices>,
}

#[derive(Message)]
struct ComputationDevices {
    #[prost(uint64, repeated, tag = "1")]
    replica_device_ids: Vec<u64>,
}
