//! Flags, configuration files, commands and exit statuses.

use std::process::ExitCode;
use std::sync::mpsc;

use fulmen::cli::Cli;
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};

use crate::process::{Scratch, printed, utf16};

fn resolved(scratch: &Scratch, line: &str) -> toml::Table {
    scratch.run(&format!("{line} --print-config")).parse().unwrap()
}

#[test]
fn flags_override_the_file_which_overrides_the_defaults() {
    let scratch = Scratch::new();
    scratch.write("a.toml", "seed = 3\nbatch_size = 8\nmodel = 'cnn'\ndropout = 0.5\nmax_time = 01:30:00\n");
    let config =
        resolved(&scratch, "classify --config a.toml --seed 4 --model mlp --detect-anomaly --devices 0,");
    let expected = toml::toml! {
        seed = 4
        model = "mlp"
        batch_size = 8
        dropout = 0.5
        max_time = "1h 30m"
        detect_anomaly = true
        devices = [0]
        num_nodes = 1
    };
    expected.iter().for_each(|(key, value)| assert_eq!(&config[key], value, "{key}"));
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_users_limit_replaces_the_programs() {
    let scratch = Scratch::new();
    assert_eq!(resolved(&scratch, "classify")["max_epochs"], 20.into());
    assert_eq!(
        resolved(&scratch, "classify --max-steps 5 --max-epochs -1")["max_epochs"],
        "unlimited".into()
    );
    scratch.run("classify --run-dir a --max-steps 25 --limit-train-batches 1 --check-val-every-n-epoch 99");
    assert_eq!(scratch.summary("a")["epoch"], 25);
}

#[test]
fn defaults_may_depend_on_the_programs_options() {
    let scratch = Scratch::new();
    let clip = |flags| resolved(&scratch, &format!("transformer {flags}")).remove("gradient_clip_val");
    assert_eq!(clip("--model gpt"), None);
    assert_eq!(clip("--model fairscale"), Some(0.05.into()));
    assert_eq!(clip("--model fairscale --gradient-clip-val 1"), Some(1.0.into()));
}

#[test]
fn a_runs_configuration_is_the_printed_one_and_replays_to_equal_bytes() {
    let scratch = Scratch::new();
    let line = "classify --model cnn --dropout 0.2 --seed 5 --max-steps 6 --batch-size 16";
    scratch.run(&format!("{line} --run-dir a"));
    assert_eq!(scratch.run(&format!("{line} --print-config")), scratch.read("a/config.toml"));

    scratch.run("classify fit --config a/config.toml --run-dir b");
    assert_eq!(scratch.read("a/config.toml"), scratch.read("b/config.toml"));
    assert!(scratch.have_equal_weights("a", "b"));
    scratch.run("classify --config a/config.toml --run-dir c --seed 6");
    assert!(!scratch.have_equal_weights("a", "c"));
}

#[test]
fn a_configuration_reads_the_same_as_windows_saves_it() {
    let scratch = Scratch::new();
    scratch.write("clean.toml", "seed = 3\nmodel = 'cnn'\n");
    scratch.write("marked.toml", "\u{feff}\r\nseed = 3\r\n\r\nmodel = 'cnn'");
    scratch.write("wide.toml", utf16("seed = 3\r\nmodel = 'cnn'\r\n"));
    let [clean, marked, wide] =
        ["clean", "marked", "wide"].map(|name| resolved(&scratch, &format!("classify --config {name}.toml")));
    assert_eq!(clean["seed"], 3.into());
    assert_eq!([&marked, &wide], [&clean; 2]);
}

#[test]
fn a_mistake_in_a_file_names_the_file_the_key_and_the_value() {
    let scratch = Scratch::new();
    for (text, message) in [
        ("max_epoch = 3", "unknown key `max_epoch`; did you mean `max_epochs`?"),
        ("drop_out = 0.1", "did you mean `dropout`?"),
        ("[trainer]\nseed = 1", "unknown section `[trainer]`"),
        ("seed = 'one'", "seed = \"one\": expected a whole number"),
        ("model = 'rnn'", "model = \"rnn\": expected `mlp` or `cnn`"),
        ("batch_size = 0", "batch_size = 0 is out of range"),
        ("dropout = 1.5", "dropout = 1.5 is out of range"),
        ("seed = 1\n\nmodel = cnn", "line 3: `model = cnn` is not TOML"),
        (&"# padding\n".repeat(110_000), "limit of 1 MiB"),
    ] {
        scratch.write("bad.toml", text);
        scratch.refuses("classify --config bad.toml", 2, &["bad.toml", message]);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn bad_usage_exits_with_2() {
    let scratch = Scratch::new();
    for (line, message) in [
        ("classify --max-epoch 3", "--max-epochs"),
        ("classify --run-dir=", "--run-dir"),
        ("classify --lr -1", "lr = -1 is out of range"),
        ("classify tset", "tset"),
        ("classify --max-steps many", "--max-steps many: expected a whole number"),
        ("classify --seed -1", "--seed -1"),
        ("classify --precision 8-true", "32-true"),
        ("classify --strategy dpp", "dpp"),
        ("classify --min-epochs 5 --max-epochs 2", "min_epochs = 5 is above max_epochs = 2"),
        ("classify --config absent.toml", "absent.toml"),
        ("classify test", "no run under runs"),
        ("transformer", "--data FILE"),
        ("gan predict", "predict"),
    ] {
        scratch.refuses(line, 2, &[message]);
    }
    assert!(scratch.run("classify --help").contains("--checkpoint-every-n-steps <N>"));
}

#[test]
fn evaluation_finds_the_runs_model_and_its_best_weights() {
    let scratch = Scratch::new();
    let fit = scratch.run("classify --model cnn --max-epochs 2 --limit-train-batches 4");
    let last = printed(&fit, "val_loss");
    let run = "runs/version_0";
    let best =
        printed(&scratch.run(&format!("classify validate --resume {run}/checkpoints/best")), "val_loss");
    assert!(best <= last);
    for flags in ["", "--resume auto", &format!("--run-dir {run}"), &format!("--checkpoint {run}")] {
        assert_eq!(printed(&scratch.run(&format!("classify test {flags}")), "test_loss"), best, "{flags}");
    }
    assert_eq!(printed(&scratch.run("classify validate --checkpoint last"), "val_loss"), last);
    scratch.refuses("classify test --model mlp", 1, &["model.safetensors"]);
    scratch.refuses("classify test --resume absent", 1, &["absent"]);
}

#[test]
fn evaluation_falls_back_to_the_last_weights() {
    let scratch = Scratch::new();
    scratch.run("classify --run-dir a --max-steps 2 --limit-val-batches 0");
    assert!(!scratch.path("a/checkpoints/best").exists());
    assert_eq!(
        scratch.run("classify test --run-dir a"),
        scratch.run("classify test --run-dir a --resume last")
    );
}

#[test]
fn only_the_first_rank_prints_results_and_errors() {
    let scratch = Scratch::new();
    let line = "classify --strategy ddp --devices 2 --run-dir a --max-steps 2";
    assert_eq!(scratch.run(line).matches("Stopped at step 2").count(), 1);
    scratch.refuses(line, 2, &["holds an earlier run"]);
}

#[test]
fn piped_output_has_no_escape_codes() {
    let output = Scratch::new().output("classify --max-epochs 1");
    assert!(output.status.success() && !output.stderr.is_empty());
    assert!(![output.stdout, output.stderr].concat().contains(&0x1b));
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let scratch = Scratch::new();
    for line in ["classify --max-epochs 1", "classify predict", "classify --print-config", "classify --help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = scratch.command(line).stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(status.unwrap().code(), Some(0), "{line}");
    }
    assert_eq!(scratch.summary("runs/version_0")["status"], "completed");
}

#[derive(Clone, Debug, PartialEq, clap::Args, Serialize, Deserialize)]
struct Args {
    #[arg(long)]
    corpus: String,
    #[arg(long, default_values_t = [1, 2])]
    widths: Vec<u32>,
    #[arg(long)]
    tied: bool,
}

/// A program that stops in its setup never builds this.
enum Unbuilt {}

impl Task for Unbuilt {
    type Model = burn::nn::Linear;
    type Batch = ();

    fn configure_model(&self, _: &Device) -> Result<Self::Model> {
        match *self {}
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        match *self {}
    }

    fn training_step(&self, _: &Self::Model, (): (), _: &mut Step) -> Result<Loss> {
        match *self {}
    }
}

#[test]
fn a_file_may_set_required_flags_lists_and_switches() {
    // The command line would otherwise install one that the test harness cannot capture.
    let _ = tracing_subscriber::fmt().with_test_writer().try_init();
    let parse = |flags: &[&str]| {
        let (sender, seen) = mpsc::channel();
        let cli = Cli::<_, Unbuilt>::new(move |args: &Args| {
            sender.send(args.clone())?;
            anyhow::bail!("the options have been seen")
        });
        (cli.run_from(["program"].iter().chain(flags)), seen.try_recv().ok())
    };
    let scratch = Scratch::new();
    let file = scratch.write("a.toml", "corpus = '-x y'\nwidths = [3]\ntied = true");
    let expected = Args { corpus: "-x y".to_owned(), widths: vec![3], tied: true };
    assert_eq!(parse(&["--config", file.to_str().unwrap()]), (ExitCode::FAILURE, Some(expected)));
    assert_eq!(parse(&[]), (ExitCode::from(2), None));
}

#[test]
fn a_program_keeps_its_own_flag_if_a_later_trainer_option_has_the_name() {
    #[derive(clap::Args, Serialize, Deserialize)]
    struct Own {
        #[arg(long)]
        sync_batchnorm: String,
        #[arg(long, default_value_t = 3)]
        validate_at_end: u32,
    }

    let _ = tracing_subscriber::fmt().with_test_writer().try_init();
    let (sender, seen) = mpsc::channel();
    let cli = Cli::<_, Unbuilt>::new(move |own: &Own| {
        sender.send((own.sync_batchnorm.clone(), own.validate_at_end))?;
        anyhow::bail!("the options have been seen")
    });
    cli.run_from(["program", "--sync-batchnorm", "mine"]);
    assert_eq!(seen.try_recv(), Ok(("mine".to_owned(), 3)));

    let own = Own { sync_batchnorm: "mine".to_owned(), validate_at_end: 3 };
    let config: toml::Table =
        Trainer::builder().hyperparameters(&own).build().unwrap().config_toml().parse().unwrap();
    assert_eq!((&config["sync_batchnorm"], &config["validate_at_end"]), (&"mine".into(), &3.into()));
}
