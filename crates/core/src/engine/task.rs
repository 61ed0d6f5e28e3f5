//! What the engine asks of a user's task.

use std::any::Any;

use anyhow::Result;
use burn::tensor::Device;

use crate::data::AnyBatch;
use crate::model::AnyModule;
use crate::pipeline::AnyStages;
use crate::predictions::{Row, Rows};
use crate::{Companions, Loss, Optimization, Plan, Step};

/// A task without its types, so that the loop is compiled once and not for every user's model.
pub(crate) trait AnyTask: Any + Send + Sync {
    fn model(&self, device: &Device) -> Result<Box<dyn AnyModule>>;
    fn architecture(&self, device: &Device) -> Result<Box<dyn AnyModule>>;
    fn companions(&self, device: &Device, companions: &mut Companions) -> Result<()>;
    fn stages(&self, model: &dyn AnyModule) -> Option<AnyStages>;
    fn optimization(&self, model: &dyn AnyModule, plan: &Plan) -> Result<Optimization>;
    fn train(&self, model: &dyn AnyModule, batch: AnyBatch, step: &mut Step) -> Result<Loss>;
    fn evaluate(&self, model: &dyn AnyModule, batch: AnyBatch, step: &mut Step) -> Result<Rows>;
    fn decode_row(&self, bytes: &[u8]) -> Result<Box<dyn Row>>;
}
