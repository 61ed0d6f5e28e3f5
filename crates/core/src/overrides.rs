//! What hooks have changed about the task's own choices: what is frozen, and the learning rate.
//!
//! A resumed run starts from what its task says now, and makes these changes again. A change is dropped if its
//! callback is gone. A change from `setup` or `on_fit_start` is replaced by what that hook does on the resume.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::current_hook::{CurrentHook, Hook};
use crate::error::Result;
use crate::model::Model;
use crate::optim::Phase;

const MAIN_RATE: &str = "lr";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Overrides {
    /// By path.
    frozen: Changes<bool>,
    rates: Changes<Option<f64>>,
    /// What was frozen before a checkpoint's changes were made again.
    #[serde(skip)]
    frozen_at_setup: BTreeSet<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Changes<T> {
    /// Made by `setup` or `on_fit_start`.
    at_start: BTreeMap<String, Change<T>>,
    /// Made by any other hook. They take precedence.
    later: BTreeMap<String, Change<T>>,
    /// The hooks that have made a change since the run began or resumed.
    #[serde(skip)]
    active: BTreeSet<Author>,
    /// For each name that a starting hook has overruled: the earlier `at_start` change, and the `later` one.
    #[serde(skip)]
    overruled: BTreeMap<String, (Option<Change<T>>, Change<T>)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Change<T> {
    to: T,
    by: Author,
}

/// A callback's key, and its hook.
type Author = (String, Hook);

fn author(current_hook: &CurrentHook) -> Author {
    (current_hook.key().to_owned(), current_hook.hook)
}

impl<T: Copy + PartialEq> Changes<T> {
    /// Notes a change, and returns the value that now holds. A starting hook that only repeats itself on a
    /// resume does not undo what was changed later.
    fn note(&mut self, name: &str, change: Change<T>) -> T {
        let to = change.to;
        if change.by.1 == Hook::Later {
            self.later.insert(name.to_owned(), change);
        } else {
            let earlier = self.at_start.insert(name.to_owned(), change.clone());
            if let Some(later) = self.later.remove(name) {
                self.overruled.entry(name.to_owned()).or_insert((earlier, later));
            }
            let repeated = self.overruled.get(name).filter(|(earlier, _)| earlier.as_ref() == Some(&change));
            self.later.extend(repeated.map(|(_, later)| (name.to_owned(), later.clone())));
        }
        self.later.get(name).map_or(to, |later| later.to)
    }

    /// Takes in the `saved` changes that still hold, after `setup` has made its own.
    fn inherit(&mut self, saved: Self, current_hook: &CurrentHook) {
        let holds = |(_, Change { by, .. }): &(String, Change<T>)| {
            current_hook.has(&by.0) && (by.1 == Hook::Later || !self.active.contains(by))
        };
        self.at_start.extend(saved.at_start.into_iter().filter(holds));
        self.later.extend(saved.later.into_iter().filter(holds));
    }

    /// The saved `at_start` changes that still hold, though their hook has changed nothing since the resume.
    fn unrepeated(&self) -> impl Iterator<Item = (&String, &Change<T>)> {
        self.at_start
            .iter()
            .filter(|(name, change)| !self.active.contains(&change.by) && !self.later.contains_key(*name))
    }

    fn values(&self) -> BTreeMap<&String, T> {
        self.at_start.iter().chain(&self.later).map(|(name, change)| (name, change.to)).collect()
    }
}

fn frozen_in(model: &Model) -> BTreeSet<String> {
    model.layout().frozen_paths().into_iter().collect()
}

fn apply_frozen<'a>(model: &mut Model, changes: impl IntoIterator<Item = (&'a String, bool)>) {
    let (before, mut frozen) = (frozen_in(model), frozen_in(model));
    for (path, is_frozen) in changes {
        _ = if is_frozen { frozen.insert(path.clone()) } else { frozen.remove(path) };
    }
    if frozen != before {
        model.set_frozen(&Vec::from_iter(frozen));
    }
}

impl Overrides {
    /// Runs `change`, and notes what it freezes and unfreezes. All that is under `pattern` counts, changed or not.
    pub(crate) fn change_frozen(
        &mut self,
        model: &mut Model,
        hook: &CurrentHook,
        pattern: Option<&str>,
        change: impl FnOnce(&mut Model) -> Result<()>,
    ) -> Result<()> {
        let (by, Self { frozen, frozen_at_setup, .. }) = (author(hook), self);
        if frozen.active.insert(by.clone()) && by.1 == Hook::FitStart {
            let is_outdated =
                |path: &String, change: &mut Change<_>| change.by == by && !frozen.later.contains_key(path);
            let outdated: Vec<_> = frozen.at_start.extract_if(.., is_outdated).collect();
            apply_frozen(model, outdated.iter().map(|(path, _)| (path, frozen_at_setup.contains(path))));
        }
        let before = frozen_in(model);
        change(model)?;
        let after = frozen_in(model);
        let mut paths = &before ^ &after;
        paths.extend(pattern.into_iter().flat_map(|pattern| model.layout().freezable_under(pattern)));
        let note = |path| {
            (path, frozen.note(String::as_str(path), Change { to: after.contains(path), by: by.clone() }))
        };
        apply_frozen(model, paths.iter().map(note));
        Ok(())
    }

    pub(crate) fn change_rate(
        &mut self,
        phases: &mut [Phase],
        hook: &CurrentHook,
        rate: Option<f64>,
    ) -> Result<()> {
        // Forcing the rate checks it, so that one that is refused is not noted.
        force_rate(phases, rate)?;
        let by = author(hook);
        self.rates.active.insert(by.clone());
        force_rate(phases, self.rates.note(MAIN_RATE, Change { to: rate, by }))
    }

    /// The rate that a hook has fixed.
    pub(crate) fn fixed_rate(&self) -> Option<f64> {
        self.rates.values().into_values().next().flatten()
    }

    /// Makes a checkpoint's changes again, after `setup`.
    pub(crate) fn inherit(
        &mut self,
        saved: Self,
        model: &mut Model,
        phases: &mut [Phase],
        hook: &CurrentHook,
    ) -> Result<()> {
        self.frozen_at_setup = frozen_in(model);
        self.frozen.inherit(saved.frozen, hook);
        self.rates.inherit(saved.rates, hook);
        apply_frozen(model, self.frozen.values());
        force_rate(phases, self.fixed_rate())
    }

    /// Only a warning, because a hook may act just on a run's first start, and its change must then hold.
    pub(crate) fn warn_of_unrepeated(&self) {
        let Self { frozen, rates, frozen_at_setup } = self;
        let path = frozen.unrepeated().find(|(path, change)| change.to != frozen_at_setup.contains(*path));
        let rate = rates.unrepeated().find(|(_, change)| change.to.is_some());
        let path = path.map(|(path, change)| (format!("`{path}`"), &change.by.0));
        let rate = rate.map(|(_, change)| ("the learning rate".to_owned(), &change.by.0));
        for (what, key) in path.into_iter().chain(rate) {
            tracing::warn!(
                "`{key}` changed {what} when the run began, and has not this time; that still holds, \
                 unless the hook undoes it"
            );
        }
    }
}

fn force_rate(phases: &mut [Phase], rate: Option<f64>) -> Result<()> {
    phases.iter_mut().try_for_each(|phase| phase.force_learning_rate(rate))
}
