//! Lets parts of a model join the training one after another.

use std::collections::BTreeSet;

use anyhow::Result;
use fulmen_core::{Callback, Context, Stage, State};

/// Freezes parts of the model when `fit` starts, and unfreezes each at its epoch.
///
/// A frozen part's dropout is off and its batch-norm statistics stand still. Give it a lower learning
/// rate for later with an optimizer [`Group`](fulmen_core::optim::Group).
///
/// ```
/// # use fulmen_callbacks::StagedUnfreezing;
/// // The head trains alone, the backbone's last block joins in epoch 2, and the rest in epoch 5.
/// let unfreezing = StagedUnfreezing::new([(2, "backbone.layer4"), (5, "backbone")]);
/// ```
#[derive(Clone, Debug)]
pub struct StagedUnfreezing {
    stages: Vec<(u64, String)>,
    unfrozen: BTreeSet<String>,
}

impl StagedUnfreezing {
    /// Takes `(epoch, pattern)` pairs. Epochs count from 0, and [patterns](fulmen_core::optim) are paths.
    pub fn new<'a>(stages: impl IntoIterator<Item = (u64, &'a str)>) -> Self {
        let stages = stages.into_iter().map(|(epoch, pattern)| (epoch, pattern.to_owned())).collect();
        Self { stages, unfrozen: BTreeSet::new() }
    }

    fn catch_up(&mut self, ctx: &mut Context) -> Result<()> {
        for (epoch, pattern) in &self.stages {
            if *epoch <= ctx.progress().epoch() && self.unfrozen.insert(pattern.clone()) {
                ctx.unfreeze(pattern)?;
            }
        }
        Ok(())
    }
}

impl Callback for StagedUnfreezing {
    // A resumed run restores what is frozen after this.
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if ctx.stage() == Stage::Fit {
            self.unfrozen.clear();
            self.stages.iter().try_for_each(|(_, pattern)| ctx.freeze(pattern))?;
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        self.unfrozen = state.read(1)?;
        Ok(())
    }

    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.catch_up(ctx)
    }

    fn on_train_epoch_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.catch_up(ctx)
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &self.unfrozen).map(Some)
    }
}
