//! The W&B logger's files. `with_wandb` checks what W&B's own client makes of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fulmen_core::logger::{Logger, RunInfo, Status};
use fulmen_loggers::WandbLogger;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{at, log, open, read, resume, train};
use crate::job;

fn identity(dir: &Path, file: &str) -> Value {
    serde_json::from_str(&read(dir, file)).unwrap()
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Each segment's `.wandb` file, oldest first.
pub(crate) fn logs(dir: &Path) -> Vec<PathBuf> {
    let files = entries(&dir.join("wandb")).into_iter().flat_map(|segment| entries(&segment));
    files.filter(|path| path.extension().is_some_and(|it| it == "wandb")).collect()
}

fn holds(log: &Path, text: &str) -> bool {
    String::from_utf8_lossy(&fs::read(log).unwrap()).contains(text)
}

fn short_run(logger: WandbLogger, dir: &Path) {
    let mut logger = resume(logger, dir, 0);
    train(&mut logger, 1..=3, 0.5);
    logger.log_text(at(3), "note", "hello").unwrap();
    logger.flush().unwrap();
    logger.close(Status::Completed).unwrap();
}

/// Plays the job, if this process is one.
fn is_job() -> bool {
    job::dirs().inspect(|dirs| dirs.iter().for_each(|dir| short_run(WandbLogger::new(), dir))).is_some()
}

#[test]
fn a_rewind_removes_later_and_torn_records_and_their_media() {
    let dir = tempdir().unwrap();
    let mut logger = resume(WandbLogger::new(), dir.path(), 0);
    train(&mut logger, 1..=200, 0.0);
    logger.log_text(at(200), "note", "kept").unwrap();
    logger.flush().unwrap();
    let file = logs(dir.path()).remove(0);
    let checkpointed = fs::read(&file).unwrap();
    assert!(checkpointed.len() > 32 << 10, "the log has more than one block");
    train(&mut logger, 201..=201, 0.0);
    logger.log_text(at(201), "note", "removed").unwrap();
    logger.close(Status::Failed).unwrap();
    let whole = fs::read(&file).unwrap();
    for cut in checkpointed.len()..=whole.len() {
        fs::write(&file, &whole[..cut]).unwrap();
        resume(WandbLogger::new(), dir.path(), 200);
        assert!(fs::read(&file).unwrap() == checkpointed, "cut at byte {cut}");
        fs::remove_dir_all(logs(dir.path())[1].parent().unwrap()).unwrap();
    }
    let pages = entries(&file.with_file_name("files/media/html"));
    assert!(pages.len() == 1 && holds(&pages[0], "kept"), "{pages:?}");
}

#[test]
fn an_evaluation_repairs_what_a_power_cut_left() {
    let dir = tempdir().unwrap();
    short_run(WandbLogger::new(), dir.path());
    resume(WandbLogger::new(), dir.path(), 3);
    let [first, second] = logs(dir.path()).try_into().unwrap();
    let whole = fs::read(&first).unwrap();
    fs::write(&first, [&whole[..], &[0; 100]].concat()).unwrap();
    fs::write(&second, "").unwrap();

    let mut logger = open(WandbLogger::new(), dir.path());
    log(&mut logger, 3, &[("test_loss", 1.0)]);
    logger.close(Status::Completed).unwrap();
    assert_eq!((fs::read(first).unwrap(), second.exists(), logs(dir.path()).len()), (whole, false, 2));
}

#[test]
fn an_evaluation_with_nothing_new_adds_no_segment() {
    let dir = tempdir().unwrap();
    short_run(WandbLogger::new(), dir.path());
    open(WandbLogger::new(), dir.path()).close(Status::Completed).unwrap();
    assert_eq!(logs(dir.path()).len(), 1);
}

#[test]
fn the_variables_describe_the_run_and_the_id_goes_to_one_run_of_a_sweep() {
    if is_job() {
        return;
    }
    let dirs = [(); 3].map(|()| tempdir().unwrap());
    let variables = [
        ("WANDB_RUN_ID", "given"),
        ("WANDB_PROJECT", "digits"),
        ("WANDB_ENTITY", "team"),
        ("WANDB_NAME", "the name"),
        ("WANDB_RUN_GROUP", "the group"),
        ("WANDB_JOB_TYPE", "the type"),
        ("WANDB_NOTES", "the notes"),
        ("WANDB_TAGS", "one, two,"),
    ];
    assert_eq!(job::run(&[], &variables, &dirs.each_ref().map(|dir| dir.path())), "");
    let [first, second, third] = dirs.each_ref().map(|dir| identity(dir.path(), "wandb.json"));
    assert_eq!(first, json!({ "run_id": "given", "project": "digits", "entity": "team" }));
    assert!(second["run_id"] != "given" && second["run_id"] != third["run_id"]);
    // Each text follows its field's tag and its length.
    for field in ["2\x09the group", ":\x08the type", "B\x08the name", "J\x09the notes", "R\x03oneR\x03two"] {
        assert!(holds(&logs(dirs[2].path())[0], field), "{field:?}");
    }
}

#[test]
fn a_resume_keeps_the_runs_id_and_project() {
    if is_job() {
        return;
    }
    let dir = tempdir().unwrap();
    job::run(&[], &[("WANDB_PROJECT", "digits")], &[dir.path()]);
    let before = identity(dir.path(), "wandb.json");
    assert_eq!(job::run(&[], &[], &[dir.path()]), "");
    let warnings = job::run(&[], &[("WANDB_PROJECT", "letters"), ("WANDB_RUN_ID", "new")], &[dir.path()]);
    assert!(warnings.contains(r#"project "letters" is ignored"#), "{warnings}");
    assert!(warnings.contains(r#"id "new" is ignored"#), "{warnings}");
    assert_eq!(identity(dir.path(), "wandb.json"), before);
    let is_same = |log: &PathBuf| holds(log, before["run_id"].as_str().unwrap()) && holds(log, "digits");
    assert_eq!(logs(dir.path()).into_iter().filter(is_same).count(), 3);
}

#[test]
fn a_disabled_logger_writes_nothing() {
    if is_job() {
        return;
    }
    let dir = tempdir().unwrap();
    job::run(&[], &[("WANDB_MODE", "disabled")], &[dir.path()]);
    assert!(entries(dir.path()).is_empty());
}

#[test]
fn settings_that_wandb_refuses_are_refused_at_the_start() {
    let refusal =
        |mut logger: WandbLogger, dir: &Path| logger.open(&RunInfo::new(dir)).unwrap_err().to_string();
    if let Some(dirs) = job::dirs() {
        return eprintln!("{}", refusal(WandbLogger::new(), &dirs[0]));
    }
    let dir = tempdir().unwrap();
    assert!(
        refusal(WandbLogger::new().project("a/b"), dir.path()).contains(r#""a/b" cannot name a W&B project"#)
    );
    assert!(refusal(WandbLogger::new().tag("x".repeat(65)), dir.path()).contains("1 to 64 characters"));
    assert!(
        job::run(&[], &[("WANDB_RUN_ID", "../up")], &[dir.path()]).contains(r#"WANDB_RUN_ID is "../up""#)
    );
    assert!(entries(dir.path()).is_empty());
}

#[test]
fn a_file_of_the_users_is_kept_and_the_id_goes_beside_it() {
    for text in [r#"{"notes":"mine"}"#, r#"{"run_id":"mine"}"#] {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join("wandb.json"), text).unwrap();
        short_run(WandbLogger::new(), dir.path());
        let first = identity(dir.path(), "wandb.1.json");
        short_run(WandbLogger::new(), dir.path());
        assert_eq!(
            (read(dir.path(), "wandb.json"), identity(dir.path(), "wandb.1.json")),
            (text.into(), first)
        );
    }
}

#[test]
fn a_folder_that_cannot_be_written_gives_one_warning() {
    if is_job() {
        return;
    }
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("wandb"), "a file").unwrap();
    let warnings = job::run(&[], &[], &[dir.path()]);
    assert!(warnings.lines().count() == 1 && warnings.contains("cannot create"), "{warnings}");
}

#[test]
#[ignore = "needs `unshare` and the right to mount a tmpfs"]
fn a_full_disk_gives_one_warning_and_the_log_stays_whole_with_unshare() {
    let Some(dirs) = job::dirs() else {
        let (wrapper, path) = (["unshare", "--map-root-user", "--mount"], std::env::var("PATH").unwrap());
        let warnings = job::run(&wrapper, &[("PATH", &path)], &[tempdir().unwrap().path()]);
        return assert!(warnings.lines().count() == 1 && warnings.contains("No space left"), "{warnings}");
    };
    let dir = &dirs[0];
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=1m", "tmpfs"])
            .arg(dir)
            .status()
            .unwrap()
            .success()
    );
    let mut logger = resume(WandbLogger::new(), dir, 0);
    fs::write(dir.join("ballast"), vec![0; 2 << 20]).unwrap_err();
    train(&mut logger, 1..=10_000, 0.0);
    logger.log_text(at(10_000), "note", "lost").unwrap();
    logger.flush().unwrap();
    fs::remove_file(dir.join("ballast")).unwrap();
    log(&mut logger, 10_001, &[("afterwards", 1.0)]);
    logger.close(Status::Completed).unwrap();

    // A resume would cut the log at a damaged record.
    let file = logs(dir).remove(0);
    let whole = fs::read(&file).unwrap();
    resume(logger, dir, 10_001);
    assert!(fs::read(&file).unwrap() == whole && holds(&file, "afterwards") && !holds(&file, "html-file"));
}
