//! Lets parts of a model join the training one after another.

use std::collections::BTreeSet;

use anyhow::Result;
use fulmen_core::{Callback, Context, Stage, State};

/// Freezes parts of the model when `fit` starts, and unfreezes each at its epoch.
///
/// A frozen part's dropout is off and its batch-norm statistics stand still. Give it a lower learning
/// rate for later with an optimizer [`Group`](fulmen_core::optim::Group).
///
/// What the model itself has frozen within a part stays frozen, such as a constant or a LoRA base. A part
/// in which the model has frozen every weight is unfrozen whole.
///
/// ```
/// # use fulmen_callbacks::StagedUnfreezing;
/// // The head trains alone, the backbone's last block joins in epoch 2, and the rest in epoch 5.
/// let unfreezing = StagedUnfreezing::new([(2, "backbone.layer4"), (5, "backbone")]);
/// ```
#[doc(alias("BackboneFinetuning", "BaseFinetuning"))]
#[derive(Clone, Debug)]
pub struct StagedUnfreezing {
    stages: Vec<(u64, String)>,
    unfrozen: BTreeSet<String>,
    /// The paths that the model itself froze, which no stage unfreezes.
    always_frozen: BTreeSet<String>,
}

impl StagedUnfreezing {
    /// Takes `(epoch, pattern)` pairs. Epochs count from 0, and [patterns](fulmen_core::optim) are paths.
    pub fn new<'a>(stages: impl IntoIterator<Item = (u64, &'a str)>) -> Self {
        let stages = stages.into_iter().map(|(epoch, pattern)| (epoch, pattern.to_owned())).collect();
        Self { stages, unfrozen: BTreeSet::new(), always_frozen: BTreeSet::new() }
    }

    fn find_always_frozen(&self, ctx: &mut Context) -> Result<BTreeSet<String>> {
        let trainable = |ctx: &Context| ctx.parameters().iter().filter(|it| it.is_trainable()).count();
        let (initial, count) = (ctx.frozen(), trainable(ctx));
        let mut always_frozen = BTreeSet::from_iter(initial.clone());
        for (_, pattern) in &self.stages {
            ctx.freeze(pattern)?;
            if trainable(ctx) == count {
                ctx.unfreeze(pattern)?;
                always_frozen = &always_frozen & &BTreeSet::from_iter(ctx.frozen());
            }
            ctx.set_frozen(&initial)?;
        }
        Ok(always_frozen)
    }

    fn reset(&mut self, ctx: &mut Context) -> Result<()> {
        self.unfrozen.clear();
        self.stages.iter().try_for_each(|(_, pattern)| ctx.freeze(pattern))?;
        self.unfreeze_due(ctx)
    }

    fn unfreeze_due(&mut self, ctx: &mut Context) -> Result<()> {
        for (epoch, pattern) in &self.stages {
            if *epoch <= ctx.progress().epoch() && self.unfrozen.insert(pattern.clone()) {
                let mut staying = ctx.frozen();
                staying.retain(|path| self.always_frozen.contains(path));
                ctx.unfreeze(pattern)?;
                let outside = ctx.frozen();
                staying.retain(|path| !outside.contains(path));
                if let Some(first) = staying.first().filter(|_| ctx.is_global_zero()) {
                    let count = staying.len();
                    tracing::warn!(
                        "unfreezing `{pattern}` but for {count} parts that the model froze, such as `{first}`"
                    );
                }
                ctx.set_frozen(&[outside, staying].concat())?;
            }
        }
        Ok(())
    }
}

impl Callback for StagedUnfreezing {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if ctx.stage() == Stage::Fit {
            self.always_frozen = self.find_always_frozen(ctx)?;
            self.reset(ctx)?;
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        self.unfrozen = state.read(1)?;
        let epoch = ctx.progress().epoch();
        let is_due =
            |pattern: &String| self.stages.iter().any(|stage| stage.1 == *pattern && stage.0 <= epoch);
        let has_other_stages = !self.unfrozen.iter().all(is_due);
        if has_other_stages { self.reset(ctx) } else { Ok(()) }
    }

    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.unfreeze_due(ctx)
    }

    fn on_train_epoch_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.unfreeze_due(ctx)
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &self.unfrozen).map(Some)
    }
}
