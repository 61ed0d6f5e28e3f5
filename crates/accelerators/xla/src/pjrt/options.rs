//! What a client takes, and what a compile takes: the program, and XLA's `CompileOptionsProto`, of which a few fields
//! suffice.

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
    const COMPILE_PORTABLE_EXECUTABLE: u64 = 4;
    [build_options(1, &[]), number(COMPILE_PORTABLE_EXECUTABLE, 1)].concat()
}

/// For a program with a replica on each of the devices that have these ids.
pub(super) fn replicated(ids: &[u64]) -> Vec<u8> {
    const DEVICE_ASSIGNMENT: u64 = 9;
    const REPLICA_COUNT: u64 = 1;
    const COMPUTATION_COUNT: u64 = 2;
    const COMPUTATION_DEVICES: u64 = 3;
    const REPLICA_DEVICE_IDS: u64 = 1;
    let replicas = ids.len() as u64;
    let ids: Vec<_> = ids.iter().flat_map(|&id| number(REPLICA_DEVICE_IDS, id)).collect();
    let assignment =
        [number(REPLICA_COUNT, replicas), number(COMPUTATION_COUNT, 1), message(COMPUTATION_DEVICES, &ids)];
    build_options(replicas, &message(DEVICE_ASSIGNMENT, &assignment.concat()))
}

fn build_options(replicas: u64, more: &[u8]) -> Vec<u8> {
    const EXECUTABLE_BUILD_OPTIONS: u64 = 3;
    const DEVICE_ORDINAL: u64 = 1;
    const NUM_REPLICAS: u64 = 4;
    const NUM_PARTITIONS: u64 = 5;
    let no_device = (-1_i64).cast_unsigned();
    let fields =
        [number(DEVICE_ORDINAL, no_device), number(NUM_REPLICAS, replicas), number(NUM_PARTITIONS, 1)];
    message(EXECUTABLE_BUILD_OPTIONS, &[&fields.concat(), more].concat())
}

fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn message(field: u64, body: &[u8]) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(body.len() as u64), body].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
