//! A whole command line for a training program: `fit`, `validate`, `test` and `predict`, a flag for
//! each of the trainer's [`Options`], and TOML configuration.
//!
//! ```no_run
//! use fulmen::cli::Cli;
//! use fulmen::prelude::*;
//! # struct Classifier { width: usize }
//! # impl Task for Classifier {
//! #     type Model = burn::nn::Linear;
//! #     type Batch = Tensor<2>;
//! #     fn configure_model(&self, device: &Device) -> Result<Self::Model> {
//! #         Ok(burn::nn::LinearConfig::new(self.width, 1).init(device))
//! #     }
//! #     fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
//! #         Ok(Optimization::sgd(0.1))
//! #     }
//! #     fn training_step(&self, model: &Self::Model, batch: Tensor<2>, _: &mut Step) -> Result<Loss> {
//! #         Ok(model.forward(batch).mean().into())
//! #     }
//! # }
//! # fn load() -> Result<Data<Tensor<2>>> { Ok(Data::new()) }
//!
//! /// Trains a classifier.
//! #[derive(clap::Args, serde::Serialize, serde::Deserialize)]
//! struct Args {
//!     /// Units in the hidden layer
//!     #[arg(long, default_value_t = 128)]
//!     width: usize,
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Cli::new(|args: &Args| Ok((Classifier { width: args.width }, load()?)))
//!         .defaults(|options| options.max_epochs = Some(10.into()))
//!         .run()
//! }
//! ```
//!
//! `docs/command-line.md` describes what the user of such a program sees.

mod console;
mod flags;
mod invocation;
mod layer;
mod saved;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use console::{Console, exit_code_after, write_metrics};
use invocation::{Action, Invocation};
use saved::SavedRun;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::Data;
use crate::options::Options;
use crate::{Error, Fitted, Predict, StopReason, Task, Trainer, TrainerBuilder, TrainerDefaults};

/// A program's own options: any struct that derives these three traits.
///
/// Each field is a flag, with clap's default and help, and a key of the configuration file. A file's
/// values pass through serde and not clap, so check ranges in the field's type or in the setup function.
pub trait Arguments: clap::Args + Serialize + DeserializeOwned {}

impl<A: clap::Args + Serialize + DeserializeOwned> Arguments for A {}

type Setup<A, T> = Box<dyn FnOnce(&A) -> Result<(T, Data<<T as Task>::Batch>)>>;
type DefaultsFor<A> = Box<dyn FnOnce(&A, &mut Options)>;
type Extend<A> = Box<dyn FnOnce(&A, TrainerBuilder) -> TrainerBuilder>;
type Predictor<T> = fn(&mut Trainer, T, PathBuf, Data<<T as Task>::Batch>, &Console) -> Result<()>;

/// The command line of a program with options `A` that trains the task `T`.
#[doc(alias = "LightningCLI")]
#[must_use]
pub struct Cli<A, T: Task> {
    setup: Setup<A, T>,
    defaults: Options,
    defaults_for: Vec<DefaultsFor<A>>,
    extensions: Vec<Extend<A>>,
    predict: Option<Predictor<T>>,
}

impl<A: Arguments, T: Task> Cli<A, T> {
    /// `setup` builds the task and its data, once the configuration has been accepted.
    pub fn new(setup: impl FnOnce(&A) -> Result<(T, Data<T::Batch>)> + 'static) -> Self {
        Self {
            setup: Box::new(setup),
            defaults: Options::default(),
            defaults_for: Vec::new(),
            extensions: Vec::new(),
            predict: None,
        }
    }

    /// Changes the defaults of the trainer's options. A user who sets any of `max_epochs`, `max_steps`,
    /// `max_time` and `stop_after` replaces the defaults of all four.
    pub fn defaults(mut self, edit: impl FnOnce(&mut Options)) -> Self {
        edit(&mut self.defaults);
        self
    }

    /// Changes defaults that depend on the program's options. `--help` cannot show these.
    pub fn defaults_for(mut self, edit: impl FnOnce(&A, &mut Options) + 'static) -> Self {
        self.defaults_for.push(Box::new(edit));
        self
    }

    /// Adds callbacks and loggers. An option that is set here overrides the user's.
    pub fn trainer(mut self, extend: impl FnOnce(&A, TrainerBuilder) -> TrainerBuilder + 'static) -> Self {
        self.extensions.push(Box::new(extend));
        self
    }

    /// Offers the `predict` command, which prints a line of JSON for each row.
    pub fn with_predict(self) -> Self
    where
        T: Predict,
    {
        Self { predict: Some(predict), ..self }
    }

    /// Does what this process's arguments say, and returns the status to exit with: 0 done, 1 failed or
    /// diverged, 2 bad usage or configuration, or 128 plus the signal that stopped `fit`.
    pub fn run(self) -> ExitCode {
        self.run_from(std::env::args_os())
    }

    /// Like [`run`](Self::run), with these arguments. The first is the program's name.
    pub fn run_from(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> ExitCode {
        let console = Console::open();
        let words = words.into_iter().map(Into::into).collect();
        self.execute(words, &console).unwrap_or_else(|error| console.fail(&error))
    }

    fn execute(self, words: Vec<OsString>, console: &Console) -> Result<ExitCode> {
        let Self { setup, mut defaults, defaults_for, extensions, predict } = self;
        let call = Invocation::parse::<A>(words, &defaults, predict.is_some())?;
        let saved = match call.action {
            Action::Fit => SavedRun::default(),
            _ => SavedRun::find(&call.options(defaults.clone())?)?,
        };
        let arguments: A = call.arguments(&saved.config)?;
        defaults_for.into_iter().for_each(|edit| edit(&arguments, &mut defaults));

        let builder = Trainer::builder().options(call.options(defaults)?).hyperparameters(&arguments);
        let builder = extensions.into_iter().fold(builder, |builder, extend| extend(&arguments, builder));
        let mut trainer = builder.build().map_err(|error| call.file.name_file_in(error))?;
        if call.prints_config {
            console.print(|out| out.write_all(trainer.config_toml().as_bytes()))?;
            return Ok(ExitCode::SUCCESS);
        }

        let (task, data) = setup(&arguments).map_err(|error| match error.chain().len() {
            1 => {
                error.downcast::<Error>().map_or_else(|other| other, |own| call.file.name_file_in(own).into())
            }
            _ => error,
        })?;
        let metrics = match (call.action, predict) {
            (Action::Fit, _) => return report(&trainer.fit(task, data)?, console),
            (Action::Validate, _) => trainer.validate(task, saved.checkpoint, data)?,
            (Action::Test, _) => trainer.test(task, saved.checkpoint, data)?,
            (Action::Predict, predict) => {
                let predict = predict.expect("the command is offered only with a predictor");
                return predict(&mut trainer, task, saved.checkpoint, data, console)
                    .map(|()| ExitCode::SUCCESS);
            }
        };
        console.print(|out| write_metrics(out, &metrics))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn report<T: Task>(fitted: &Fitted<T>, console: &Console) -> Result<ExitCode> {
    let printed = console.print(|out| {
        writeln!(out, "Stopped at step {}: {}", fitted.progress.global_step(), fitted.stop_reason)?;
        write_metrics(out, &fitted.metrics)?;
        fitted.run_dir.iter().try_for_each(|dir| writeln!(out, "The run is in {}", dir.display()))
    });
    match &fitted.stop_reason {
        // After a hangup there is no terminal to print to.
        StopReason::Signal(number) => Ok(exit_code_after(*number)),
        reason @ StopReason::Diverged(_) => Err(anyhow!("the run {reason}")),
        _ => printed.map(|()| ExitCode::SUCCESS),
    }
}

fn predict<T: Predict>(
    trainer: &mut Trainer,
    task: T,
    checkpoint: PathBuf,
    data: Data<T::Batch>,
    console: &Console,
) -> Result<()> {
    let rows = trainer.predict(task, checkpoint, data)?;
    console.print(|out| rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::to_string(row)?)))
}
