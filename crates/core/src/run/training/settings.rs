//! Warns of the settings that a resumed run has changed, in case a flag was left out by mistake.

use std::collections::BTreeSet;
use std::path::Path;

use super::Training;
use crate::checkpoint::{Settings, run_around};
use crate::run::RunFolder;
use crate::weights::Fingerprints;

/// Prefixes of the options that a resume is expected to change. They say how long or where to train.
const EXPECTED: [&str; 12] = [
    "max_",
    "min_",
    "stop_after",
    "accelerator",
    "collective_",
    "bucket_cap_mb",
    "gather_model",
    "log_",
    "checkpoint_",
    "enable_",
    "validate_at_end",
    "default_root_dir",
];
/// These matter only through the global batch.
const TOPOLOGY: [&str; 3] = ["devices", "num_nodes", "strategy"];
const GLOBAL_BATCH: &str = "the global batch";

impl Training<'_> {
    /// Call it before any hook has changed what is frozen.
    pub(super) fn describe_settings(&self) -> Settings {
        let ctx = &self.run.ctx;
        let validation: Vec<_> = self.validation_feeds.iter().map(|feed| feed.loader.describe()).collect();
        let frozen = match &ctx.frozen()[..] {
            [] => "nothing".to_owned(),
            [only] => format!("`{only}`"),
            all @ [first, .., last] => format!("{} parts, from `{first}` to `{last}`", all.len()),
        };
        let mut settings = self.as_settings(self.run.config.table());
        settings.insert("the optimizer".to_owned(), ctx.engine.describe_optimizers());
        settings.insert("the validation data".to_owned(), format!("[{}]", validation.join(", ")));
        settings.insert("what the model freezes".to_owned(), frozen);
        settings
    }

    /// The same with the global batch, which may change from one epoch to the next.
    pub(super) fn present_settings(&self) -> Settings {
        let batch = self.plan().global_batch_size(self.run.ctx.progress.epoch);
        self.settings.clone().into_iter().chain([(GLOBAL_BATCH.to_owned(), batch.to_string())]).collect()
    }

    /// A checkpoint of the first release has no settings, but the run around it has its configuration.
    pub(super) fn warn_of_changes(&self, saved: Option<&Settings>, checkpoint: &Path) {
        let read = |dir: &Path| {
            std::fs::read_to_string(RunFolder::config_path(dir)).ok()?.parse::<toml::Table>().ok()
        };
        let (earlier, now) = match (saved, run_around(checkpoint).and_then(|dir| read(&dir))) {
            (Some(saved), _) => (saved.clone(), self.present_settings()),
            (None, Some(config)) => (self.as_settings(config), self.as_settings(self.run.config.table())),
            (None, None) => return,
        };
        let keeps_batch = match saved {
            Some(_) => earlier.get(GLOBAL_BATCH) == now.get(GLOBAL_BATCH),
            None => self.run.ctx.options.global_batch_size.is_some(),
        };
        let names: BTreeSet<_> = earlier.keys().chain(now.keys()).collect();
        for name in names.into_iter().filter(|name| !(keeps_batch && TOPOLOGY.contains(&name.as_str()))) {
            let [before, after] = [&earlier, &now].map(|all| all.get(name).map_or("unset", String::as_str));
            if before != after {
                self.run
                    .mesh()
                    .warn(format_args!("resuming with {name} = {after}, though the run had {before}"));
            }
        }
    }

    /// Only a warning, because a random constant differs between accelerators, and the saved one is then right.
    pub(super) fn warn_of_constants(&mut self, saved: &Fingerprints) {
        let now = &self.run.constants;
        if let Some((path, _)) =
            saved.iter().find(|(path, old)| now.get(*path).is_some_and(|new| new != *old))
        {
            self.run.mesh().warn(format_args!(
                "the model now has another `{path}`, but the run goes on with the checkpoint's; \
                 to change it, use `set_weights` in `on_fit_start`"
            ));
        }
        self.run.constants.extend(saved.clone());
    }

    fn as_settings(&self, config: toml::Table) -> Settings {
        // A hyperparameter such as `max_length` only looks like one of those options.
        let is_expected = |name: &String| {
            EXPECTED.iter().any(|start| name.starts_with(start))
                && !self.run.config.task_table.contains_key(name)
        };
        let unexpected = config.into_iter().filter(|(name, _)| !is_expected(name));
        unexpected.map(|(name, value)| (name, value.to_string())).collect()
    }
}
