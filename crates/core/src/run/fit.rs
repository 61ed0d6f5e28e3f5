//! A caller's handle on a `fit`, and its result.

use std::any::Any;
use std::marker::PhantomData;
use std::path::PathBuf;

use super::training::Training;
use super::{Components, Run};
use crate::checkpoint::{BEST, LAST};
use crate::data::AnyData;
use crate::error::{Error, Result, refuse};
use crate::metrics::Metrics;
use crate::task::Erased;
use crate::{Context, Progress, StopReason, Task};

/// A `fit` in progress, for a caller who writes the outer loop. See [`Trainer::start`](crate::Trainer::start).
///
/// Dropping it before [`finish`](Self::finish) fails the run, so that no other rank waits for it.
#[must_use]
pub struct Fit<'t, T> {
    /// It is gone once the run has ended.
    training: Option<Training<'t>>,
    task: PhantomData<T>,
}

/// The result of a `fit`.
#[non_exhaustive]
pub struct Fitted<T: Task> {
    /// The trained model, in evaluation mode.
    ///
    /// Under `fsdp` a large one stays sharded: see [`gather_model`](crate::options::Options::gather_model).
    /// `validate`, `test` and `predict` then take it on the same ranks, and reading a weight of it panics.
    pub model: T::Model,
    /// The task, with whatever its hooks have kept.
    pub task: T,
    /// Why training stopped.
    pub stop_reason: StopReason,
    /// Where it stopped.
    pub progress: Progress,
    /// The last value of everything logged.
    pub metrics: Metrics,
    /// The step that the validation scores among them are from. With `validate_at_end` it is the last.
    pub validated_at: Option<u64>,
    /// This process's rank. Under `ddp` every rank returns from `fit`, and only rank 0 should print or write.
    pub rank: usize,
    /// The run folder or its address, unless the run wrote nothing.
    pub run_dir: Option<PathBuf>,
    /// The checkpoint with the best monitored score, if one was saved.
    pub best_checkpoint: Option<PathBuf>,
    /// The checkpoint of the last step, if checkpoints are on.
    pub last_checkpoint: Option<PathBuf>,
}

impl<T: Task> Fitted<T> {
    /// Fails if a signal stopped the run, or it diverged. Either ends one `fit` and not the program, so a
    /// program that goes on to another should call this.
    pub fn uninterrupted(self) -> Result<Self> {
        match self.stop_reason {
            StopReason::Signal(number) => Err(Error::Signal(number)),
            StopReason::Diverged(path) => Err(Error::Anomaly {
                step: self.progress.global_step,
                what: format!("the value of `{path}`"),
            }),
            _ => Ok(self),
        }
    }
}

impl<'t, T: Task> Fit<'t, T> {
    pub(crate) fn start(components: &'t mut Components, task: T, data: &dyn AnyData) -> Result<Self> {
        Ok(Self {
            training: Some(Training::start(components, Box::new(Erased::new(task)), data)?),
            task: PhantomData,
        })
    }

    /// Runs one global batch with any validation, epoch end and checkpoint that follow it. It returns
    /// `false`, having run nothing, once training has stopped.
    pub fn step(&mut self) -> Result<bool> {
        let Some(training) = &mut self.training else { refuse!("this fit has already failed") };
        let has_stepped = training.run.ctx.stopped.is_none();
        if has_stepped {
            training.attempt(Training::step).inspect_err(|_| self.training = None)?;
        }
        Ok(has_stepped)
    }

    /// What a hook would see, between two steps. There is none after an error.
    pub fn context(&mut self) -> Option<&mut Context> {
        self.training.as_mut().map(|training| &mut training.run.ctx)
    }

    /// Ends the run where it stands. Every rank must call it after the same step.
    pub fn finish(mut self) -> Result<Fitted<T>> {
        let Some(mut training) = self.training.take() else { refuse!("this fit has already failed") };
        let (stop_reason, in_bucket) = training.attempt(Training::finish)?;
        let Run { hooks, ctx, .. } = training.run;
        let saved = |name: &str| {
            let is_listed = in_bucket.as_ref().map(|names| names.iter().any(|own| own == name));
            ctx.checkpoint_path(name).filter(|path| is_listed.unwrap_or_else(|| path.exists()))
        };
        let task: Box<dyn Any> = hooks.task;
        Ok(Fitted {
            model: ctx.engine.model.to_result(),
            task: task.downcast::<Erased<T>>().expect("the task keeps its type").task,
            stop_reason,
            best_checkpoint: saved(BEST),
            last_checkpoint: saved(LAST),
            validated_at: training.validated_at,
            rank: ctx.rank(),
            progress: ctx.progress,
            metrics: ctx.metrics,
            run_dir: ctx.folder.map(|folder| folder.address),
        })
    }
}

impl<T> Drop for Fit<'_, T> {
    fn drop(&mut self) {
        if let Some(training) = &mut self.training {
            training.fail(&Error::Config("the fit was dropped before `finish` was called".to_owned()));
        }
    }
}
