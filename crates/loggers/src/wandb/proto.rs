//! The parts of W&B's messages that the logger uses, from its `wandb_internal.proto`.
//!
//! A member of a `oneof` is an optional field here, which has the same encoding.

use prost::Message;

#[derive(Message)]
pub(super) struct Record {
    #[prost(message, optional, tag = 2)] pub(super) history: Option<History>,
    #[prost(message, optional, tag = 3)] pub(super) summary: Option<Update>,
    #[prost(message, optional, tag = 5)] pub(super) config: Option<Update>,
    #[prost(message, optional, tag = 6)] pub(super) files: Option<Files>,
    #[prost(message, optional, tag = 12)] pub(super) metric: Option<Metric>,
    #[prost(message, optional, tag = 17)] pub(super) run: Option<Run>,
    #[prost(message, optional, tag = 18)] pub(super) exit: Option<Exit>,
}

#[derive(Message)]
pub(super) struct History {
    #[prost(message, repeated, tag = 1)] pub(super) items: Vec<Item>,
    #[prost(message, optional, tag = 2)] pub(super) step: Option<Step>,
    #[prost(uint64, optional, tag = 3)] pub(super) relative_time_ms: Option<u64>,
}

#[derive(Message)]
pub(super) struct Step {
    #[prost(uint64, tag = 1)] pub(super) number: u64,
}

/// `SummaryRecord` or `ConfigRecord`.
#[derive(Message)]
pub(super) struct Update {
    #[prost(message, repeated, tag = 1)] pub(super) items: Vec<Item>,
}

/// `HistoryItem`, `SummaryItem` or `ConfigItem`.
#[derive(Message)]
pub(super) struct Item {
    #[prost(string, tag = 1)] pub(super) key: String,
    #[prost(string, tag = 16)] pub(super) value_json: String,
}

#[derive(Message)]
pub(super) struct Files {
    #[prost(message, repeated, tag = 1)] pub(super) files: Vec<FilesItem>,
}

#[derive(Message)]
pub(super) struct FilesItem {
    #[prost(string, tag = 1)] pub(super) path: String,
}

#[derive(Message)]
pub(super) struct Metric {
    #[prost(string, tag = 1)] pub(super) name: String,
    #[prost(string, tag = 2)] pub(super) glob_name: String,
    #[prost(string, tag = 4)] pub(super) step_metric: String,
    #[prost(message, optional, tag = 6)] pub(super) options: Option<MetricOptions>,
}

#[derive(Message)]
pub(super) struct MetricOptions {
    #[prost(bool, tag = 3)] pub(super) defined: bool,
}

#[derive(Clone, Message)]
pub(super) struct Run {
    #[prost(string, tag = 1)] pub(super) id: String,
    #[prost(string, tag = 2)] pub(super) entity: String,
    #[prost(string, tag = 3)] pub(super) project: String,
    #[prost(string, tag = 6)] pub(super) group: String,
    #[prost(string, tag = 7)] pub(super) job_type: String,
    #[prost(string, tag = 8)] pub(super) name: String,
    #[prost(string, tag = 9)] pub(super) notes: String,
    #[prost(string, repeated, tag = 10)] pub(super) tags: Vec<String>,
    #[prost(message, optional, tag = 17)] pub(super) start_time: Option<Timestamp>,
    #[prost(bool, tag = 24)] pub(super) resume: bool,
}

/// `google.protobuf.Timestamp`.
#[derive(Clone, Message)]
pub(super) struct Timestamp {
    #[prost(uint64, tag = 1)] pub(super) seconds: u64,
    #[prost(uint32, tag = 2)] pub(super) nanos: u32,
}

#[derive(Message)]
pub(super) struct Exit {
    #[prost(int32, tag = 1)] pub(super) code: i32,
    #[prost(uint64, optional, tag = 4)] pub(super) relative_time_ms: Option<u64>,
}
