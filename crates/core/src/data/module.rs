//! The loaders of all stages, given directly or built on demand.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::{DataLoader, Loader};
use crate::Stage;
use crate::error::{Error, Result, guard, refuse};

/// Builds loaders when a stage first needs them. Wrap it in [`Data::module`].
#[doc(alias = "LightningDataModule")]
pub trait DataModule: Send + Sync + 'static {
    /// What the loaders collate into.
    type Batch;

    /// Downloads or preprocesses. It runs in one process on each node, and the others wait for it.
    fn prepare_data(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// The training loader.
    fn train_loader(&self) -> anyhow::Result<DataLoader<Self::Batch>>;

    /// The validation loaders.
    fn val_loaders(&self) -> anyhow::Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// The test loaders.
    fn test_loaders(&self) -> anyhow::Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// The loaders to predict.
    fn predict_loaders(&self) -> anyhow::Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }
}

/// The data of a run. A stage also takes a bare loader, and `fit` a `(train, val)` pair.
pub struct Data<B> {
    /// Indexed by [`slot`].
    given: [Vec<DataLoader<B>>; 4],
    bare: Option<DataLoader<B>>,
    module: Option<Arc<OnDemand<B>>>,
}

struct OnDemand<B> {
    module: Box<dyn DataModule<Batch = B>>,
    is_prepared: AtomicBool,
    built: [OnceLock<Vec<DataLoader<B>>>; 4],
}

fn slot(stage: Stage) -> usize {
    match stage {
        Stage::Fit => 0,
        Stage::SanityCheck | Stage::Validate => 1,
        Stage::Test => 2,
        Stage::Predict => 3,
    }
}

impl<B> Data<B> {
    /// No loaders yet.
    pub fn new() -> Self {
        Self { given: Default::default(), bare: None, module: None }
    }

    /// Loaders that `module` builds on demand, once each.
    pub fn module(module: impl DataModule<Batch = B>) -> Self {
        let module =
            OnDemand { module: Box::new(module), is_prepared: false.into(), built: Default::default() };
        Self { module: Some(Arc::new(module)), ..Self::new() }
    }

    /// Sets the training loader.
    pub fn train(mut self, loader: DataLoader<B>) -> Self {
        self.given[slot(Stage::Fit)] = vec![loader];
        self
    }

    /// Adds a validation loader.
    pub fn val(self, loader: DataLoader<B>) -> Self {
        self.with(Stage::Validate, loader)
    }

    /// Adds a test loader.
    pub fn test(self, loader: DataLoader<B>) -> Self {
        self.with(Stage::Test, loader)
    }

    /// Adds a loader to predict.
    pub fn predict(self, loader: DataLoader<B>) -> Self {
        self.with(Stage::Predict, loader)
    }

    fn with(mut self, stage: Stage, loader: DataLoader<B>) -> Self {
        self.given[slot(stage)].push(loader);
        self
    }

    /// Gives a bare loader to the stage that it was passed to.
    pub(crate) fn for_stage(mut self, stage: Stage) -> Self {
        self.given[slot(stage)].extend(self.bare.take());
        self
    }
}

impl<B> Default for Data<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> Clone for Data<B> {
    fn clone(&self) -> Self {
        Self { given: self.given.clone(), bare: self.bare.clone(), module: self.module.clone() }
    }
}

impl<B> From<&Data<B>> for Data<B> {
    fn from(data: &Self) -> Self {
        data.clone()
    }
}

impl<B> From<DataLoader<B>> for Data<B> {
    fn from(loader: DataLoader<B>) -> Self {
        Self { bare: Some(loader), ..Self::new() }
    }
}

impl<B> From<&DataLoader<B>> for Data<B> {
    fn from(loader: &DataLoader<B>) -> Self {
        loader.clone().into()
    }
}

impl<B> From<(DataLoader<B>, DataLoader<B>)> for Data<B> {
    fn from((train, val): (DataLoader<B>, DataLoader<B>)) -> Self {
        Self::new().train(train).val(val)
    }
}

/// [`Data`] without its batch type.
pub(crate) trait AnyData {
    fn prepare(&self) -> Result<()>;
    fn is_built(&self, stage: Stage) -> bool;
    /// A stage's loaders, each with a name of its own.
    fn loaders(&self, stage: Stage) -> Result<Vec<Loader>>;
}

impl<B: 'static> AnyData for Data<B> {
    fn prepare(&self) -> Result<()> {
        if let Some(lazy) = self.module.as_ref().filter(|lazy| !lazy.is_prepared.load(Ordering::Acquire)) {
            guard(|| lazy.module.prepare_data()).map_err(failed("preparing the data".to_owned()))?;
            lazy.is_prepared.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn is_built(&self, stage: Stage) -> bool {
        let slot = slot(stage);
        !self.given[slot].is_empty()
            || self.module.as_ref().is_none_or(|lazy| lazy.built[slot].get().is_some())
    }

    fn loaders(&self, stage: Stage) -> Result<Vec<Loader>> {
        let loaders = match (&self.given[slot(stage)], &self.module) {
            (given, Some(lazy)) if given.is_empty() => lazy.loaders(stage)?,
            (given, _) => given,
        };
        let mut named: Vec<Loader> = Vec::new();
        for (index, loader) in loaders.iter().enumerate() {
            let mut loader = loader.erased.clone();
            if loader.name.is_empty() {
                loader.name = index.to_string();
            }
            if named.iter().any(|other| other.name == loader.name) {
                refuse!("two {stage} loaders are called `{}`; give each a name of its own", loader.name);
            }
            named.push(loader);
        }
        Ok(named)
    }
}

impl<B: 'static> OnDemand<B> {
    fn loaders(&self, stage: Stage) -> Result<&Vec<DataLoader<B>>> {
        let cell = &self.built[slot(stage)];
        if let Some(built) = cell.get() {
            return Ok(built);
        }
        let built = guard(|| match stage {
            Stage::Fit => Ok(vec![self.module.train_loader()?]),
            Stage::SanityCheck | Stage::Validate => self.module.val_loaders(),
            Stage::Test => self.module.test_loaders(),
            Stage::Predict => self.module.predict_loaders(),
        });
        let built = built.map_err(failed(format!("loading the {stage} data")))?;
        Ok(cell.get_or_init(|| built))
    }
}

fn failed(at: String) -> impl FnOnce(anyhow::Error) -> Error {
    |cause| Error::unwrap_or(cause, |cause| Error::Data { at, cause })
}
