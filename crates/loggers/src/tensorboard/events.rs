//! TensorBoard's `Event` messages. The field numbers are those of its `event.proto`, `summary.proto`,
//! `tensor.proto` and the hparams plugin's `plugin_data.proto`.

use std::collections::BTreeMap;

use anyhow::Result;
use fulmen_core::logger::{Image, Status};
use serde_json::Value;

use super::protobuf::{Message, split_varint};
use crate::encode::{plain_text, png, unix_time};

const SUMMARY_FIELD: u64 = 5;
const DT_FLOAT: u64 = 1;
const DT_STRING: u64 = 7;
const BINS: usize = 30;

fn event(step: u64) -> Message {
    Message::new().double(1, unix_time().as_secs_f64()).integer(2, step)
}

/// The step of an event that [`summary`] wrote, from its first bytes.
pub(super) fn summary_step(event: &[u8]) -> Option<u64> {
    // The wall time with its key, and the step's key.
    const BEFORE_STEP: usize = 10;
    let (step, rest) = split_varint(event.get(BEFORE_STEP..)?)?;
    (split_varint(rest)?.0 >> 3 == SUMMARY_FIELD).then_some(step)
}

fn summary(step: u64, values: impl IntoIterator<Item = Message>) -> Message {
    let summary = values.into_iter().fold(Message::new(), |summary, value| summary.message(1, value));
    event(step).message(SUMMARY_FIELD, summary)
}

fn tagged(name: &str) -> Message {
    Message::new().bytes(1, name)
}

fn for_plugin(name: &str, plugin: &str, content: Message, tensor: Message) -> Message {
    let plugin_data = Message::new().bytes(1, plugin).message(2, content);
    tagged(name).message(8, tensor).message(9, Message::new().message(1, plugin_data))
}

pub(super) fn file_version() -> Message {
    event(0).bytes(3, "brain.Event:2")
}

/// A `SessionLog.START`, on which TensorBoard forgets `step` and all after it.
pub(super) fn restart(step: u64) -> Message {
    event(step).message(7, Message::new().integer(1, 1))
}

pub(super) fn scalars(step: u64, values: &[(String, f64)]) -> Message {
    summary(step, values.iter().map(|(name, value)| tagged(name).float(2, *value as f32)))
}

pub(super) fn text(step: u64, name: &str, text: &str) -> Message {
    let tensor = Message::new().integer(1, DT_STRING).bytes(8, text);
    summary(step, [for_plugin(name, "text", Message::new(), tensor)])
}

pub(super) fn image(step: u64, name: &str, image: &Image) -> Result<Message> {
    let size = Message::new().integer(1, image.height() as u64).integer(2, image.width() as u64);
    let image = size.integer(3, image.channels() as u64).bytes(4, png(image)?);
    Ok(summary(step, [tagged(name).message(4, image)]))
}

/// Bins of equal width over the finite values, if there are any.
pub(super) fn histogram(step: u64, name: &str, values: &[f32]) -> Option<Message> {
    let finite = || values.iter().copied().filter(|value| value.is_finite()).map(f64::from);
    let (min, max) = (finite().reduce(f64::min)?, finite().reduce(f64::max)?);
    let bins = if min < max { BINS } else { 1 };
    let width = (max - min) / bins as f64;
    let mut counts = vec![0.0; bins];
    for value in finite() {
        counts[(((value - min) / width) as usize).min(bins - 1)] += 1.0;
    }
    let histogram = Message::new()
        .double(1, min)
        .double(2, max)
        .double(3, counts.iter().sum())
        .double(4, finite().sum())
        .double(5, finite().map(|value| value * value).sum())
        .doubles(6, (1..=bins).map(|bin| min + width * bin as f64))
        .doubles(7, counts);
    Some(summary(step, [tagged(name).message(5, histogram)]))
}

pub(super) fn hyperparameters(values: &BTreeMap<String, Value>) -> Message {
    let mut start = Message::new().double(5, unix_time().as_secs_f64());
    for (name, value) in values {
        let value = match (value.as_f64(), value.as_bool()) {
            (Some(number), _) => Message::new().double(2, number),
            (_, Some(flag)) => Message::new().integer(4, flag.into()),
            _ => Message::new().bytes(3, plain_text(value)),
        };
        start = start.message(1, Message::new().bytes(1, name).message(2, value));
    }
    hparams("_hparams_/session_start_info", Message::new().message(3, start))
}

pub(super) fn outcome(status: Status) -> Message {
    let status = if status == Status::Completed { 1 } else { 2 };
    let end = Message::new().integer(1, status).double(2, unix_time().as_secs_f64());
    hparams("_hparams_/session_end_info", Message::new().message(4, end))
}

fn hparams(tag: &str, content: Message) -> Message {
    summary(0, [for_plugin(tag, "hparams", content, Message::new().integer(1, DT_FLOAT).float(5, 0.0))])
}
