//! Calls the hooks of the task and of the callbacks, in that order, and saves and restores their state.

use std::collections::BTreeMap;

use crate::current_hook::keys_of;
use crate::engine::AnyTask;
use crate::error::{Error, Result, guard};
use crate::options::Options;
use crate::plan::Accumulation;
use crate::state::{SavedState, TensorSink, TensorSource};
use crate::task::TaskWithHooks;
use crate::{Activity, Callback, Context, Planner, Stage};

pub(super) struct Hooks<'t> {
    pub(super) task: Box<dyn TaskWithHooks>,
    pub(super) callbacks: &'t mut [Box<dyn Callback>],
}

/// Calls a hook on the task and on every callback: `hook!(run, on_step_end, &report)`.
macro_rules! hook {
    ($run:expr, $hook:ident $(, $argument:expr)*) => {
        $run.hooks.call(&mut $run.ctx, stringify!($hook), |callback, ctx| callback.$hook(ctx $(, $argument)*))
    };
}
pub(super) use hook;

impl Hooks<'_> {
    pub(super) fn task(&self) -> &dyn AnyTask {
        self.task.as_ref()
    }

    fn iter(&mut self) -> impl Iterator<Item = &mut dyn Callback> {
        in_order(self.task.hooks(), self.callbacks)
    }

    /// The key of each one's saved state. Ask each time, because a callback may choose its name in `setup`.
    pub(super) fn keys(&mut self) -> Vec<String> {
        keys_of(self.iter().map(|callback| callback.name()))
    }

    /// Stops at the first error.
    pub(super) fn call(
        &mut self,
        ctx: &mut Context,
        hook: &str,
        mut call: impl FnMut(&mut dyn Callback, &mut Context) -> anyhow::Result<()>,
    ) -> Result<()> {
        for (index, callback) in self.iter().enumerate() {
            ctx.current_hook.enter(index, hook);
            guarded(callback, hook, |callback| call(callback, ctx))?;
        }
        ctx.current_hook.leave();
        ctx.lap(Activity::Hooks);
        Ok(())
    }

    /// For the end of a failed run, where an error in one callback must not keep the others from being called.
    pub(super) fn call_despite_errors(
        &mut self,
        ctx: &mut Context,
        hook: &str,
        mut call: impl FnMut(&mut dyn Callback, &mut Context) -> anyhow::Result<()>,
    ) {
        for (index, callback) in self.iter().enumerate() {
            ctx.current_hook.enter(index, hook);
            super::warn_on(guarded(callback, hook, |callback| call(callback, ctx)));
        }
    }

    pub(super) fn save(
        &mut self,
        ctx: &mut Context,
        sink: &mut TensorSink,
    ) -> Result<BTreeMap<String, SavedState>> {
        let (mut saved, hook) = (BTreeMap::new(), "on_save_checkpoint");
        for (index, (key, callback)) in self.keys().into_iter().zip(self.iter()).enumerate() {
            ctx.current_hook.enter(index, hook);
            if let Some(state) = guarded(callback, hook, |callback| callback.on_save_checkpoint(ctx))? {
                saved.insert(key.clone(), sink.keep(&state_prefix(&key), state));
            }
        }
        ctx.current_hook.leave();
        Ok(saved)
    }

    pub(super) fn load(
        &mut self,
        ctx: &mut Context,
        mut saved: BTreeMap<String, SavedState>,
        source: &TensorSource,
    ) -> Result<()> {
        let (is_fit, has_task, hook) =
            (ctx.stage == Stage::Fit, self.task.hooks().is_some(), "on_load_checkpoint");
        for (index, (key, callback)) in self.keys().into_iter().zip(self.iter()).enumerate() {
            let is_task = has_task && index == 0;
            if let Some(state) =
                saved.remove(&key).filter(|_| is_fit || is_task || callback.loads_for_evaluation())
            {
                let state = source.state(&state_prefix(&key), &state);
                ctx.current_hook.enter(index, hook);
                guarded(callback, hook, |callback| callback.on_load_checkpoint(ctx, &state))?;
            }
        }
        ctx.current_hook.leave();
        for key in saved.keys().filter(|_| is_fit) {
            ctx.engine.mesh.warn(format_args!(
                "the checkpoint has the state of a callback `{key}`, which this run does not have"
            ));
        }
        Ok(())
    }
}

/// Calls `on_plan`, which comes before there is a run.
pub(crate) fn plan_accumulation(
    options: &Options,
    task: Option<&mut dyn Callback>,
    callbacks: &mut [Box<dyn Callback>],
) -> Result<Accumulation> {
    let mut planner = Planner::new(options);
    for callback in in_order(task.map(|task| &mut *task), callbacks) {
        guarded(callback, "on_plan", |callback| callback.on_plan(&mut planner))?;
    }
    Ok(planner.accumulation)
}

fn in_order<'a>(
    task: Option<&'a mut dyn Callback>,
    callbacks: &'a mut [Box<dyn Callback>],
) -> impl Iterator<Item = &'a mut dyn Callback> {
    task.into_iter().chain(callbacks.iter_mut().map(|callback| callback.as_mut()))
}

/// Turns a hook's error or panic into an error that names the callback and the hook.
fn guarded<T>(
    callback: &mut dyn Callback,
    hook: &str,
    call: impl FnOnce(&mut dyn Callback) -> anyhow::Result<T>,
) -> Result<T> {
    guard(|| call(&mut *callback)).map_err(|cause| {
        Error::unwrap_or(cause, |cause| Error::Hook { hook: format!("{}::{hook}", callback.name()), cause })
    })
}

fn state_prefix(key: &str) -> String {
    format!("callback/{key}/state")
}
