//! The parts of TensorBoard's messages that the logger uses, from its `event.proto`, `summary.proto` and
//! `tensor.proto`, and the hparams plugin's `plugin_data.proto`.
//!
//! A member of a `oneof` is an optional field here, which has the same encoding.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub(super) struct Event {
    #[prost(double, tag = 1)] pub(super) wall_time: f64,
    #[prost(uint64, tag = 2)] pub(super) step: u64,
    #[prost(string, optional, tag = 3)] pub(super) file_version: Option<String>,
    #[prost(message, optional, tag = 5)] pub(super) summary: Option<Summary>,
    #[prost(message, optional, tag = 7)] pub(super) session_log: Option<SessionLog>,
}

#[derive(Message)]
pub(super) struct SessionLog {
    #[prost(int32, tag = 1)] pub(super) status: i32,
}

#[derive(Message)]
pub(super) struct Summary {
    #[prost(message, repeated, tag = 1)] pub(super) values: Vec<SummaryValue>,
}

#[derive(Message)]
pub(super) struct SummaryValue {
    #[prost(string, tag = 1)] pub(super) tag: String,
    #[prost(float, optional, tag = 2)] pub(super) simple_value: Option<f32>,
    #[prost(message, optional, tag = 4)] pub(super) image: Option<SummaryImage>,
    #[prost(message, optional, tag = 5)] pub(super) histogram: Option<Histogram>,
    #[prost(message, optional, tag = 8)] pub(super) tensor: Option<Tensor>,
    #[prost(message, optional, tag = 9)] pub(super) metadata: Option<SummaryMetadata>,
}

#[derive(Message)]
pub(super) struct SummaryImage {
    #[prost(uint64, tag = 1)] pub(super) height: u64,
    #[prost(uint64, tag = 2)] pub(super) width: u64,
    #[prost(uint64, tag = 3)] pub(super) channels: u64,
    #[prost(bytes, tag = 4)] pub(super) png: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Histogram {
    #[prost(double, tag = 1)] pub(super) min: f64,
    #[prost(double, tag = 2)] pub(super) max: f64,
    #[prost(double, tag = 3)] pub(super) count: f64,
    #[prost(double, tag = 4)] pub(super) sum: f64,
    #[prost(double, tag = 5)] pub(super) sum_squares: f64,
    #[prost(double, repeated, tag = 6)] pub(super) bucket_limits: Vec<f64>,
    #[prost(double, repeated, tag = 7)] pub(super) buckets: Vec<f64>,
}

#[derive(Message)]
pub(super) struct Tensor {
    #[prost(int32, tag = 1)] pub(super) dtype: i32,
    #[prost(float, repeated, tag = 5)] pub(super) floats: Vec<f32>,
    #[prost(string, repeated, tag = 8)] pub(super) strings: Vec<String>,
}

#[derive(Message)]
pub(super) struct SummaryMetadata {
    #[prost(message, optional, tag = 1)] pub(super) plugin_data: Option<PluginData>,
}

#[derive(Message)]
pub(super) struct PluginData {
    #[prost(string, tag = 1)] pub(super) plugin_name: String,
    #[prost(message, optional, tag = 2)] pub(super) content: Option<HParamsPluginData>,
}

#[derive(Message)]
pub(super) struct HParamsPluginData {
    #[prost(message, optional, tag = 3)] pub(super) start: Option<SessionStartInfo>,
    #[prost(message, optional, tag = 4)] pub(super) end: Option<SessionEndInfo>,
}

#[derive(Message)]
pub(super) struct SessionStartInfo {
    #[prost(btree_map = "string, message", tag = 1)] pub(super) hparams: BTreeMap<String, HParam>,
    #[prost(double, tag = 5)] pub(super) start_time: f64,
}

#[derive(Message)]
pub(super) struct SessionEndInfo {
    #[prost(int32, tag = 1)] pub(super) status: i32,
    #[prost(double, tag = 2)] pub(super) end_time: f64,
}

/// `google.protobuf.Value`.
#[derive(Message, PartialEq)]
pub(super) struct HParam {
    #[prost(double, optional, tag = 2)] pub(super) number: Option<f64>,
    #[prost(string, optional, tag = 3)] pub(super) text: Option<String>,
    #[prost(bool, optional, tag = 4)] pub(super) flag: Option<bool>,
}
