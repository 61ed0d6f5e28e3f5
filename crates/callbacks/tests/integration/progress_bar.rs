//! Each test runs itself again as a child process, which trains, and reads what the child printed.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use fulmen_callbacks::{EarlyStopping, ModelSummary, ProgressBar, Throughput};
use fulmen_core::data::{Cursor, Items, Source, Stream};
use tempfile::tempdir;

use crate::harness::*;

const IS_CHILD: &str = "FULMEN_TEST_CHILD";

/// The command that runs this test as the child. The child gets none, and trains instead.
fn child(train: impl FnOnce()) -> Option<Vec<String>> {
    if env::var_os(IS_CHILD).is_some() {
        train();
        return None;
    }
    let (program, test) = (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let marker = format!("{IS_CHILD}=1");
    let words = [
        "env",
        &marker,
        "RUST_BACKTRACE=0",
        program.to_str().unwrap(),
        &test,
        "--exact",
        "--nocapture",
        "--include-ignored",
    ];
    Some(words.map(str::to_owned).to_vec())
}

fn piped(train: impl FnOnce()) -> Option<String> {
    let command = child(train)?;
    let output = Command::new(&command[0]).args(&command[1..]).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{text}");
    assert!(!text.contains(['\x1b', '\r']), "{text:?}");
    Some(text)
}

/// A real terminal, on a tmux server of its own.
struct Tmux(tempfile::TempDir);

impl Tmux {
    fn start(command: &[String]) -> Self {
        let tmux = Self(tempdir().unwrap());
        let mut arguments =
            vec!["new-session", "-d", "-x", "100", "-y", "40", "sh", "-c", r#""$@"; cat"#, "sh"];
        arguments.extend(command.iter().map(String::as_str));
        tmux.run(&arguments);
        tmux
    }

    fn run(&self, arguments: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("socket")).args(arguments);
        String::from_utf8(tmux.output().expect("tmux is installed").stdout).unwrap()
    }

    fn screen_with(&self, text: &str) -> String {
        let mut screen = String::new();
        for _ in 0..3000 {
            screen = self.run(&["capture-pane", "-p"]);
            if screen.contains(text) {
                return screen;
            }
            thread::sleep(Duration::from_millis(20));
        }
        panic!("`{text}` never appeared on\n{screen}");
    }

    fn press_enter(&self) {
        self.run(&["send-keys", "Enter"]);
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        self.run(&["kill-session"]);
    }
}

/// The lines that start with `start`, without the parts that depend on time.
fn steady(text: &str, start: &str) -> Vec<String> {
    let is_steady = |part: &&str| !part.ends_with("/s") && !part.ends_with("to go");
    let lines = text.lines().filter(|line| line.starts_with(start));
    lines.map(|line| line.split("  ").filter(is_steady).collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_pipe_gets_a_plain_line_for_each_epoch_and_the_reason_for_stopping() {
    let train = || {
        let trainer =
            bare(5).callback(ModelSummary::new()).callback(ProgressBar::new()).callback(Throughput::new());
        let mut trainer = trainer.callback(EarlyStopping::default().patience(1)).build().unwrap();
        let fitted = trainer.fit(climb(&[0.5, 0.75]), data()).unwrap();
        trainer.test(climb(&[]), &fitted.model, items(3)).unwrap();
    };
    let Some(text) = piped(train) else { return };
    let epochs = [
        "Epoch 0: step 2 head=2.000 train_loss=-2.000 val_gain=-0.5000 val_loss=0.5000",
        "Epoch 1: step 4 head=4.000 train_loss=-6.000 val_gain=-0.7500 val_loss=0.7500",
    ];
    assert_eq!(steady(&text, "Epoch"), epochs);
    assert_eq!(steady(&text, "Pair"), ["Pair: 2 parameters (2 trainable, 0 frozen), 8 B"]);
    assert_eq!(steady(&text, "Stopped"), ["Stopped: `val_loss` did not improve on 0.5000 in 1 check"]);
    assert!(steady(&text, "Test: batch 3")[0].ends_with("head=4.000"), "{text}");
}

struct Counting;

impl Stream for Counting {
    type Item = usize;

    fn open(&self, cursor: Cursor) -> Result<Items<usize>> {
        Ok(Box::new((cursor.offset as usize..4).map(Ok)))
    }
}

#[test]
fn a_stream_is_followed_across_a_resume_in_mid_epoch() {
    let train = || {
        let dir = tempdir().unwrap();
        for steps in [3, 6] {
            let bar = ProgressBar::new().metrics(["train_loss", "late"]);
            let mut trainer =
                builder(dir.path(), 9).max_steps(steps).resume("auto").callback(bar).build().unwrap();
            trainer.fit(climb(&[]), (Source::stream(Counting).collate(|items, _| items), items(1))).unwrap();
        }
    };
    let Some(text) = piped(train) else { return };
    let lines = [
        "Epoch 0, unfinished: step 3 train_loss=-4.000",
        "Epoch 0: step 4 train_loss=-6.000",
        "Epoch 1, unfinished: step 6 train_loss=-10.00",
    ];
    assert_eq!(steady(&text, "Epoch"), lines);
}

fn fit_until_panic(before_step: fn(u64) -> Result<()>) {
    let mut trainer = bare(2).callback(ProgressBar::new()).build().unwrap();
    assert!(trainer.fit(Climb { before_step, ..climb(&[]) }, items(4)).is_err());
}

#[test]
fn a_panic_reaches_a_pipe_with_no_escape_codes() {
    let before_step = |steps_done| if steps_done < 6 { Ok(()) } else { panic!("shapes differ") };
    let Some(text) = piped(|| fit_until_panic(before_step)) else { return };
    assert!(text.contains("Epoch 0: step 4") && text.contains("\nshapes differ\n"), "{text}");
}

#[test]
#[ignore = "needs tmux"]
fn a_terminal_gets_a_live_bar_and_keeps_a_panics_text() {
    let before_step = |steps_done| {
        // Longer than the time between two draws.
        thread::sleep(Duration::from_millis(120));
        if steps_done == 6 {
            std::io::stdin().read_line(&mut String::new())?;
            panic!("shapes differ:\nleft\nright");
        }
        Ok(())
    };
    let Some(command) = child(|| fit_until_panic(before_step)) else { return };
    let tmux = Tmux::start(&command);
    let live = tmux.screen_with("Epoch 1 ━━━━━━╸───── 2/4");
    let bar = live.trim_end().lines().last().unwrap();
    assert!(bar.contains(" steps/s  ETA ") && bar.ends_with("train_loss=-6.000"), "{live}");

    tmux.press_enter();
    let after = tmux.screen_with("test result: ok");
    assert_eq!(steady(&after, "Epoch 0"), ["Epoch 0: step 4 train_loss=-6.000"]);
    assert!(after.contains("\nshapes differ:\nleft\nright\n"), "{after}");
    assert_eq!(tmux.run(&["display-message", "-p", "#{cursor_flag}"]).trim(), "1");
}
