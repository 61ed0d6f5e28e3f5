//! The model that a `fit` returns. A sharded one cannot be read, and carries its shards for a later run to take.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use burn::tensor::{Device, FloatDType};
use fulmen_autodiff::internal::{Erased, Source};

use super::{AnyModule, Model, Part};
use crate::error::{Error, Result, raise, refuse};

const UNREADABLE: &str = "under `fsdp`, `fit` has returned only this rank's shards of the model, which only \
    `validate`, `test` and `predict` with the same ranks and precision can take, unchanged; set gather_model = true, export in \
    `on_fit_end`, or load a checkpoint";

struct Returned {
    model: Mutex<Model>,
    /// The [`outline`] of what was returned.
    outline: OnceLock<Outline>,
}

type Outline = (String, Vec<bool>);

/// It shows a change to a field, a buffer or a placeholder, which the kept model would not have.
fn outline(module: &dyn AnyModule) -> Outline {
    (module.debug_text(), module.param_infos().iter().map(|info| info.has_value).collect())
}

impl Model {
    pub(crate) fn to_result<M: 'static>(&self) -> M {
        let (mut result, mut kept) = (self.for_evaluation(), self.for_evaluation());
        if let Some(shards) = &mut kept.shards {
            shards.gatherer = None;
            let returned = Arc::new(Returned { model: Mutex::new(kept), outline: OnceLock::new() });
            let source: Arc<dyn Source> = returned.clone();
            let source_at = |slot: usize| self.is_sharded(self.layout.slots[slot]).then(|| source.clone());
            result.module = Some(result.take().lazily(&source_at).intercepted(&|_, _| Some(source.clone())));
            returned.outline.get_or_init(|| outline(result.module()));
        }
        result.into_module()
    }

    /// Undoes [`to_result`](Self::to_result), for a rank that is to hold `part` in `dtype` on `device`. A whole
    /// module gives `None`.
    pub(crate) fn from_result(
        module: &dyn AnyModule,
        part: Option<Part>,
        dtype: FloatDType,
        device: &Device,
    ) -> Result<Option<Self>> {
        let Some(source) = module.intercepts().into_iter().find_map(|(_, it)| it.source) else {
            return Ok(None);
        };
        let Some(Returned { model, outline: original }) = (source.as_ref() as &dyn Any).downcast_ref() else {
            refuse!(
                "this model gathers its weights from a run under `fsdp`; take `evaluation_model` there instead"
            );
        };
        let mut model = model.lock().unwrap_or_else(PoisonError::into_inner).for_evaluation();
        let has_other_type =
            model.layout.parameters.iter().any(|it| it.is_shardable() && it.dtype != dtype.into());
        if model.part() != part || has_other_type || original.get() != Some(&outline(module)) {
            refuse!("{UNREADABLE}");
        }
        for shard in model.shards.iter_mut().flat_map(|shards| &mut shards.values) {
            *shard = shard.take().map(|shard| shard.to_device(device));
        }
        model.module = Some(model.take().moved_to(device).training_copy());
        Ok(Some(model))
    }
}

impl Source for Returned {
    fn read(&self) -> Erased {
        raise(Error::Config(UNREADABLE.to_owned()))
    }
}

impl fmt::Debug for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the shards of a finished run")
    }
}
