//! A flag for each of the trainer's options. A flag's text becomes a TOML value, so both are read alike.

use clap::builder::NonEmptyStringValueParser;
use clap::{Arg, ArgMatches};
use toml::Value;

use crate::options::{LATER_OPTIONS, Options};

/// How a flag's text is read, with the placeholder that the help shows.
#[derive(Clone, Copy)]
enum ValueKind {
    /// As text, even if it looks like a number.
    Text(&'static str),
    /// As a number, a boolean or a list if it is one.
    Typed(&'static str),
    /// Like `Typed`, and `true` when the flag has no value.
    Switch(&'static str),
}

use ValueKind::{Switch, Text, Typed};

type Flag = (&'static str, ValueKind, &'static str);

#[rustfmt::skip]
const SECTIONS: [(&str, &[Flag]); 6] = [
    ("Run", &[
        ("run_dir", Text("DIR"), "The run folder or its address in a bucket, in place of a numbered one"),
        ("default_root_dir", Text("DIR"), "Where numbered run folders go"),
        ("resume", Text("auto|best|last|PATH"), "The checkpoint to continue from, or to evaluate"),
        ("seed", Typed("N"), "The source of all randomness"),
        ("log_every_n_steps", Typed("N"), "Steps between two logged rows"),
        ("checkpoint_every_n_steps", Typed("N"), "Also save checkpoints/last at every nth step"),
        ("checkpoint_frozen_weights", Switch("BOOL"), "Save frozen weights, and not just their fingerprints"),
        ("enable_checkpointing", Switch("BOOL"), "Write checkpoints"),
        ("enable_logging", Switch("BOOL"), "Run the loggers"),
        ("enable_progress_bar", Switch("BOOL"), "Show progress"),
        ("enable_model_summary", Switch("BOOL"), "Show the model's parts and sizes"),
        ("enable_signal_handling", Switch("BOOL"), "Save and stop on SIGTERM, SIGINT and SIGUSR1"),
        ("return_predictions", Switch("BOOL"), "Collect and print the rows of predict"),
    ]),
    ("Length", &[
        ("max_epochs", Typed("N"), "Stop after this many epochs, or `unlimited`"),
        ("max_steps", Typed("N"), "Stop after this many steps, or `unlimited`"),
        ("max_time", Text("TIME"), "Stop after this much training, such as `30min`"),
        ("stop_after", Text("SPAN"), "Stop after a budget, such as `1000000 tokens`"),
        ("min_epochs", Typed("N"), "Hold back early stopping for this many epochs"),
        ("min_steps", Typed("N"), "Hold back early stopping for this many steps"),
    ]),
    ("Batches", &[
        ("batch_size", Typed("N"), "Items that each process takes at once"),
        ("global_batch_size", Typed("N"), "Items behind one update, on any hardware"),
        ("accumulate_grad_batches", Typed("N"), "Batches behind one update"),
        ("auto_micro_batches", Switch("BOOL"), "Halve the micro-batches when a device runs out of memory"),
        ("gradient_clip_val", Typed("X"), "The limit on gradients"),
        ("gradient_clip_algorithm", Text("norm|value"), "What that limit applies to"),
    ]),
    ("Hardware", &[
        ("accelerator", Text("NAME"), "The kind of device"),
        ("devices", Typed("N|LIST"), "Devices on each node: a count, or indices such as `0,2`"),
        ("num_nodes", Typed("N"), "Nodes in the job"),
        ("strategy", Text("NAME"), "How training is spread over the devices"),
        ("collective_timeout", Text("TIME"), "How long a rank waits for the others"),
        ("min_ranks", Typed("N"), "Go on while at least so many processes live, and let new ones join"),
        ("precision", Text("NAME"), "32-true, 16-mixed, bf16-mixed, 16-true or bf16-true"),
        ("stochastic_rounding", Switch("BOOL"), "Round updates of 16-bit weights at random, without bias"),
        ("activation_checkpointing", Switch("BOOL"), "Recompute activations to save memory"),
        ("sync_batchnorm", Switch("BOOL"), "Take batch-norm statistics over all devices"),
        ("bucket_cap_mb", Typed("MIB"), "Gradients summed at a time beside the backward pass, if not 25"),
        ("gather_model", Switch("BOOL"), "Under fsdp, make the trained model whole on every rank"),
    ]),
    ("Pipeline", &[
        ("pipeline_devices", Typed("N"), "Devices in one pipeline, if not all of a node's"),
        ("pipeline_balance", Typed("size|time|LIST"), "How stages are placed, or how many on each device: `3,1`"),
        ("pipeline_chunks", Typed("N"), "The parts that a batch flows in, if not four a device"),
        ("pipeline_recompute", Text("always|except_last|never"), "Which chunks run forward twice to save memory"),
    ]),
    ("Validation and debugging", &[
        ("val_check_interval", Typed("N|FRACTION|SPAN"), "When to validate, if not at the end of an epoch"),
        ("check_val_every_n_epoch", Typed("N"), "Validate only in every nth epoch"),
        ("validate_at_end", Switch("BOOL"), "Validate the last step too, if it is between two validations"),
        ("num_sanity_val_steps", Typed("N"), "Validation batches before training"),
        ("limit_train_batches", Typed("N|FRACTION"), "The part of each training epoch that runs"),
        ("limit_val_batches", Typed("N|FRACTION"), "The part of validation that runs"),
        ("limit_test_batches", Typed("N|FRACTION"), "The part of test that runs"),
        ("limit_predict_batches", Typed("N|FRACTION"), "The part of predict that runs"),
        ("fast_dev_run", Switch("N"), "Run one or N batches of each stage and write nothing"),
        ("overfit_batches", Typed("N|FRACTION"), "Train and validate on the same few batches"),
        ("detect_anomaly", Switch("BOOL"), "Name the first value that is not finite"),
    ]),
];

/// The trainer's flags in one program, each with its heading.
pub(super) struct Flags(Vec<(&'static str, Flag)>);

pub(super) fn long_name(key: &str) -> String {
    key.replace('_', "-")
}

impl Flags {
    /// All but the [later](LATER_OPTIONS) ones whose names the program's `own` flags have.
    pub(super) fn beside(own: &[Arg]) -> Self {
        let is_taken =
            |key: &str| own.iter().any(|it| it.get_id() == key || it.get_long() == Some(&long_name(key)));
        let all =
            SECTIONS.into_iter().flat_map(|(heading, flags)| flags.iter().map(move |&flag| (heading, flag)));
        Self(all.filter(|(_, (key, ..))| !(LATER_OPTIONS.contains(key) && is_taken(key))).collect())
    }

    /// The names of the options.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, (key, ..))| *key)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys().any(|known| known == key)
    }

    /// The flags, whose help shows `defaults`.
    pub(super) fn arguments(&self, defaults: &Options) -> Vec<Arg> {
        let defaults = toml::Table::try_from(defaults).unwrap_or_default();
        let argument = |&(heading, (key, form, help)): &(&'static str, Flag)| {
            let default = defaults.get(key).map(|value| format!(" [default: {}]", plain(value)));
            let flag = Arg::new(key).long(long_name(key)).help_heading(heading).allow_negative_numbers(true);
            let flag = flag.help(format!("{help}{}", default.unwrap_or_default()));
            // An empty value is usually an unset shell variable, and as a path it is the working directory.
            let flag = flag.value_parser(NonEmptyStringValueParser::new());
            match form {
                Text(name) if key == "resume" => flag.value_name(name).visible_alias("checkpoint"),
                Text(name) | Typed(name) => flag.value_name(name),
                Switch(name) => flag.value_name(name).num_args(0..=1).default_missing_value("true"),
            }
        };
        self.0.iter().map(argument).collect()
    }

    /// The options that the command line sets.
    pub(super) fn given(&self, matches: &ArgMatches) -> toml::Table {
        let value = |&(_, (key, form, _)): &(_, Flag)| {
            let text: &String = matches.get_one(key)?;
            let value = match form {
                Text(_) => None,
                Typed(_) | Switch(_) => typed(text),
            };
            Some((key.to_owned(), value.unwrap_or_else(|| text.as_str().into())))
        };
        self.0.iter().filter_map(value).collect()
    }
}

fn typed(text: &str) -> Option<Value> {
    let number = text.parse().map(Value::Integer).or_else(|_| text.parse().map(Value::Float));
    number.ok().or_else(|| text.to_lowercase().parse().ok().filter(|value: &Value| !value.is_datetime()))
}

/// A value as it is typed on a command line.
pub(super) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_option_has_one_flag() {
        // JSON keeps the fields that are `None`.
        let mut options = Options::default();
        (options.sync_batchnorm, options.auto_micro_batches) = (true, true);
        let (fields, flags) = (serde_json::to_value(options).unwrap(), Flags::beside(&[]));
        let fields: BTreeSet<_> = fields.as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(flags.keys().collect::<BTreeSet<_>>(), fields);
        assert_eq!(flags.keys().count(), fields.len());
    }
}
