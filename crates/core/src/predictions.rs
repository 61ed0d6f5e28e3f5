//! Predicted rows, without their type.

use std::any::Any;

use anyhow::Result;
use serde::Serialize;

use crate::codec;

/// The rows predicted for one batch.
pub struct Predictions(pub(crate) Rows);

impl Predictions {
    /// The rows, if `T` is the task's [`Output`](crate::Predict::Output), and otherwise none.
    pub fn rows<T: 'static>(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|row| (row.as_ref() as &dyn Any).downcast_ref())
    }

    /// Each row as one line of JSON.
    pub fn json_rows(&self) -> impl Iterator<Item = Result<String>> {
        self.0.iter().map(|row| row.as_ref().to_json())
    }
}

/// A predicted row of any type.
pub(crate) trait Row: Any + Send {
    fn to_json(&self) -> Result<String>;
    fn to_bytes(&self) -> Result<Vec<u8>>;
}

impl<T: Serialize + Send + 'static> Row for T {
    fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        codec::to_bytes(self)
    }
}

pub(crate) type Rows = Vec<Box<dyn Row>>;

pub(crate) fn into_typed<R: 'static>(rows: Rows) -> Vec<R> {
    rows.into_iter()
        .map(|row| *(row as Box<dyn Any>).downcast().expect("rows keep the task's type"))
        .collect()
}
