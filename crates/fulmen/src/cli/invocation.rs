//! What the user asked for: a command, flags and a configuration file, and how they combine.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::PossibleValue;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::flags::Flags;
use super::layer::{ConfigLayer, to_table};
use super::{Arguments, flags};
use crate::Error;
use crate::options::Options;

const COMMAND: &str = "fulmen-command";
const CONFIG: &str = "fulmen-config";
const PRINT_CONFIG: &str = "fulmen-print-config";
const LIMITS: [&str; 4] = ["max_epochs", "max_steps", "max_time", "stop_after"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Fit,
    Validate,
    Test,
    Predict,
}

const ACTIONS: [(Action, &str, &str); 4] = [
    (Action::Fit, "fit", "Train, and validate along the way"),
    (Action::Validate, "validate", "Score a checkpoint on the validation data"),
    (Action::Test, "test", "Score a checkpoint on the test data"),
    (Action::Predict, "predict", "Print a checkpoint's predictions as JSON lines"),
];

pub(super) struct Invocation {
    pub(super) action: Action,
    pub(super) prints_config: bool,
    /// The file of `--config`, less what flags override.
    pub(super) file: ConfigLayer,
    flags: ConfigLayer,
    /// The program's own flags, as it declared them.
    own: Vec<Arg>,
    trainer_flags: Flags,
    parser: Command,
    words: Vec<OsString>,
    matches: ArgMatches,
}

impl Invocation {
    /// Help and mistakes in the flags come back as a [`clap::Error`].
    pub(super) fn parse<A: Arguments>(
        words: Vec<OsString>,
        defaults: &Options,
        predicts: bool,
    ) -> anyhow::Result<Self> {
        let program = A::augment_args(Command::new("fulmen"));
        let own: Vec<_> = program.get_arguments().cloned().collect();
        let trainer_flags = Flags::beside(&own);
        if let Some(name) = own.iter().map(Arg::get_id).find(|&id| trainer_flags.has(id.as_str())) {
            let message =
                format!("the program's option `{name}` has the name of a trainer option; rename it");
            return Err(Error::Config(message).into());
        }
        let parser = parser(program, trainer_flags.arguments(defaults), predicts);
        let matches = parser.clone().try_get_matches_from(&words)?;
        let command = matches.get_one::<String>(COMMAND);
        let action = ACTIONS.iter().find(|(_, name, _)| command.is_some_and(|command| command == name));
        let file = matches.get_one::<PathBuf>(CONFIG).map(|path| ConfigLayer::read(path)).transpose()?;
        Ok(Self {
            action: action.map_or(Action::Fit, |&(action, ..)| action),
            prints_config: matches.get_flag(PRINT_CONFIG),
            file: file.unwrap_or_default().only(|key| !is_on_command_line(&matches, key)),
            flags: ConfigLayer::of_flags(trainer_flags.given(&matches)),
            own,
            trainer_flags,
            parser,
            words,
            matches,
        })
    }

    /// The trainer's options: `defaults`, then the file, then the flags.
    pub(super) fn options(&self, mut defaults: Options) -> Result<Options, Error> {
        // A user's limit replaces all the default limits, which could otherwise end the run sooner.
        if LIMITS.iter().any(|key| self.file.get(key).or(self.flags.get(key)).is_some()) {
            (defaults.max_epochs, defaults.max_steps) = (None, None);
            (defaults.max_time, defaults.stop_after) = (None, None);
        }
        self.flags.apply_to(self.file.only(|key| self.trainer_flags.has(key)).apply_to(defaults)?)
    }

    /// The program's options: its defaults, then those of an `earlier` run, the file and the flags.
    pub(super) fn arguments<A: Arguments>(&self, earlier: &ConfigLayer) -> anyhow::Result<A> {
        let earlier =
            earlier.only(|key| !is_on_command_line(&self.matches, key) && self.file.get(key).is_none());
        let mut arguments = A::from_arg_matches(&self.with_required([&self.file, &earlier])?)?;
        let fields = to_table(&arguments)?;
        let own = self.own.iter().map(|flag| flag.get_id().as_str()).chain(fields.keys().map(String::as_str));
        let mut known: Vec<_> = own.collect();
        known.sort_unstable();
        known.dedup();
        known.extend(self.trainer_flags.keys());
        self.file.require_known(&known)?;
        for layer in [&earlier, &self.file] {
            arguments =
                layer.only(|key| !self.trainer_flags.has(key) && known.contains(&key)).apply_to(arguments)?;
        }
        Ok(arguments)
    }

    /// The matches, as if the required flags that a file sets had been typed.
    fn with_required(&self, files: [&ConfigLayer; 2]) -> anyhow::Result<ArgMatches> {
        let mut words = self.words.clone();
        for flag in self.own.iter().filter(|flag| flag.is_required_set()) {
            let key = flag.get_id().as_str();
            let Some(long) = flag.get_long().filter(|_| !self.matches.contains_id(key)) else { continue };
            let Some(value) = files.iter().find_map(|file| file.get(key)) else {
                let help = flag.get_help().map(|help| format!(" ({help})")).unwrap_or_default();
                let message =
                    format!("--{long} is required{help}; give it, or set `{key}` in a --config file");
                return Err(Error::Config(message).into());
            };
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            words.extend(values.iter().map(|value| format!("--{long}={}", flags::plain(value)).into()));
        }
        Ok(self.parser.clone().try_get_matches_from(words)?)
    }
}

fn parser(program: Command, trainer_flags: Vec<Arg>, predicts: bool) -> Command {
    let actions = ACTIONS.iter().filter(|(action, ..)| predicts || *action != Action::Predict);
    let actions: Vec<_> = actions.map(|&(_, name, help)| PossibleValue::new(name).help(help)).collect();
    let command = Arg::new(COMMAND).value_name("COMMAND").value_parser(actions).default_value("fit");
    let config = Arg::new(CONFIG).long("config").value_name("FILE.toml").value_parser(value_parser!(PathBuf));
    let print_config = Arg::new(PRINT_CONFIG).long("print-config").action(ArgAction::SetTrue);
    program
        // A file may set a required flag, and it has not been read yet.
        .mut_args(|flag| if flag.is_positional() { flag } else { flag.required(false) })
        .args_override_self(true)
        .arg(command.help("What to do"))
        .arg(config.help("Read options from this file; flags override it"))
        .arg(print_config.help("Print the resolved configuration and exit"))
        .args(trainer_flags)
}

fn is_on_command_line(matches: &ArgMatches, key: &str) -> bool {
    matches.ids().any(|id| id == key) && matches.value_source(key) != Some(ValueSource::DefaultValue)
}
