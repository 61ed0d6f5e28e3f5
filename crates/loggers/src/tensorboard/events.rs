//! Builds the `Event` for each kind of value.

use std::collections::BTreeMap;

use anyhow::Result;
use fulmen_core::logger::{Image, Status};
use prost::Message;
use serde_json::Value;

use super::proto::*;
use crate::encode::{plain_text, png, unix_time};

const DT_FLOAT: i32 = 1;
const DT_STRING: i32 = 7;
const SESSION_START: i32 = 1;
const STATUS_SUCCESS: i32 = 1;
const STATUS_FAILURE: i32 = 2;
const BINS: usize = 30;

fn event(step: u64) -> Event {
    Event { wall_time: unix_time().as_secs_f64(), step, ..Event::default() }
}

/// The step of an encoded event, if it holds a summary.
pub(super) fn summary_step(encoded: &[u8]) -> Option<u64> {
    Event::decode(encoded).ok().filter(|event| event.summary.is_some()).map(|event| event.step)
}

fn summary(step: u64, values: impl IntoIterator<Item = SummaryValue>) -> Event {
    Event { summary: Some(Summary { values: values.into_iter().collect() }), ..event(step) }
}

fn tagged(name: &str) -> SummaryValue {
    SummaryValue { tag: name.to_owned(), ..SummaryValue::default() }
}

fn for_plugin(name: &str, plugin: &str, content: Option<HParamsPluginData>, tensor: Tensor) -> SummaryValue {
    let plugin_data = Some(PluginData { plugin_name: plugin.to_owned(), content });
    SummaryValue { tensor: Some(tensor), metadata: Some(SummaryMetadata { plugin_data }), ..tagged(name) }
}

pub(super) fn file_version() -> Event {
    Event { file_version: Some("brain.Event:2".to_owned()), ..event(0) }
}

/// A `SessionLog.START`, on which TensorBoard forgets `step` and all after it.
pub(super) fn restart(step: u64) -> Event {
    Event { session_log: Some(SessionLog { status: SESSION_START }), ..event(step) }
}

pub(super) fn scalars(step: u64, values: &[(String, f64)]) -> Event {
    let scalar = |name, value| SummaryValue { simple_value: Some(value as f32), ..tagged(name) };
    summary(step, values.iter().map(|(name, value)| scalar(name, *value)))
}

pub(super) fn text(step: u64, name: &str, text: &str) -> Event {
    let tensor = Tensor { dtype: DT_STRING, strings: vec![text.to_owned()], ..Tensor::default() };
    summary(step, [for_plugin(name, "text", None, tensor)])
}

pub(super) fn image(step: u64, name: &str, image: &Image) -> Result<Event> {
    let [height, width, channels] = [image.height(), image.width(), image.channels()].map(|size| size as u64);
    let image = Some(SummaryImage { height, width, channels, png: png(image)? });
    Ok(summary(step, [SummaryValue { image, ..tagged(name) }]))
}

/// Bins of equal width over the finite values, if there are any.
pub(super) fn histogram(step: u64, name: &str, values: &[f32]) -> Option<Event> {
    let finite = || values.iter().copied().filter(|value| value.is_finite()).map(f64::from);
    let (min, max) = (finite().reduce(f64::min)?, finite().reduce(f64::max)?);
    let bins = if min < max { BINS } else { 1 };
    let width = (max - min) / bins as f64;
    let mut buckets = vec![0.0; bins];
    for value in finite() {
        buckets[(((value - min) / width) as usize).min(bins - 1)] += 1.0;
    }
    let (count, sum, sum_squares) = (buckets.iter().sum(), finite().sum(), finite().map(|x| x * x).sum());
    let bucket_limits = (1..=bins).map(|bin| min + width * bin as f64).collect();
    let histogram = Some(Histogram { min, max, count, sum, sum_squares, bucket_limits, buckets });
    Some(summary(step, [SummaryValue { histogram, ..tagged(name) }]))
}

pub(super) fn hyperparameters(values: &BTreeMap<String, Value>) -> Event {
    let hparams = values.iter().map(|(name, value)| {
        let (number, flag) = (value.as_f64(), value.as_bool());
        let text = (number.is_none() && flag.is_none()).then(|| plain_text(value));
        (name.clone(), HParam { number, text, flag })
    });
    let start = Some(SessionStartInfo { hparams: hparams.collect(), start_time: unix_time().as_secs_f64() });
    hparams_event("_hparams_/session_start_info", HParamsPluginData { start, end: None })
}

pub(super) fn outcome(status: Status) -> Event {
    let status = if status == Status::Completed { STATUS_SUCCESS } else { STATUS_FAILURE };
    let end = Some(SessionEndInfo { status, end_time: unix_time().as_secs_f64() });
    hparams_event("_hparams_/session_end_info", HParamsPluginData { start: None, end })
}

fn hparams_event(tag: &str, content: HParamsPluginData) -> Event {
    let placeholder = Tensor { dtype: DT_FLOAT, floats: vec![0.0], ..Tensor::default() };
    summary(0, [for_plugin(tag, "hparams", Some(content), placeholder)])
}
