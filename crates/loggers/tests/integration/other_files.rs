//! A logger changes no file that is not its own.

use std::any::type_name;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use fulmen_core::logger::{Logger, RunInfo, Status};
use fulmen_loggers::{CsvLogger, CurvesLogger, JsonLinesLogger, TensorBoardLogger, WandbLogger};
use tempfile::tempdir;

use crate::harness::{open, read, resume, train};

/// Every file under `dir`, with its content.
fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let under = |path: PathBuf| {
        if path.is_dir() { files(&path) } else { [(path.clone(), fs::read(&path).unwrap())].into() }
    };
    paths.flat_map(under).collect()
}

fn finished_run<L: Logger + Default>(dir: &Path, offset: f64) {
    let mut logger = resume(L::default(), dir, 0);
    train(&mut logger, 1..=5, offset);
    logger.close(Status::Completed).unwrap();
}

#[test]
fn a_resume_of_a_linked_copy_leaves_the_original_alone() {
    resume_a_linked_copy::<CsvLogger>();
    resume_a_linked_copy::<JsonLinesLogger>();
    resume_a_linked_copy::<CurvesLogger>();
    resume_a_linked_copy::<TensorBoardLogger>();
    resume_a_linked_copy::<WandbLogger>();
}

/// `cp -al` and `cp -as` make such copies.
fn resume_a_linked_copy<L: Logger + Default>() {
    for link in [fs::hard_link::<PathBuf, PathBuf> as fn(_, _) -> _, symlink] {
        let (original, copy) = (tempdir().unwrap(), tempdir().unwrap());
        finished_run::<L>(original.path(), 0.0);
        let before = files(original.path());
        for path in before.keys() {
            let target = copy.path().join(path.strip_prefix(&original).unwrap());
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            link(path.clone(), target).unwrap();
        }
        let mut logger = resume(L::default(), copy.path(), 2);
        for step in [3, 3, 4] {
            train(&mut logger, step..=step, 0.5);
            logger.flush().unwrap();
        }
        logger.close(Status::Completed).unwrap();
        assert!(files(original.path()) == before, "{} changed the original", type_name::<L>());
    }
}

#[test]
fn a_picture_of_the_users_is_kept_and_the_curves_go_beside_it() {
    const PICTURE: &str = r#"<svg xmlns="http://www.w3.org/2000/svg"><title>Learning curves</title></svg>"#;
    let (plain, dir) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(dir.path().join("curves.svg"), PICTURE).unwrap();
    for offset in [0.0, 0.5] {
        finished_run::<CurvesLogger>(plain.path(), offset);
        finished_run::<CurvesLogger>(dir.path(), offset);
        assert_eq!(read(dir.path(), "curves.svg"), PICTURE);
        assert_eq!(read(dir.path(), "curves.1.svg"), read(plain.path(), "curves.svg"));
    }
    assert_eq!((files(plain.path()).len(), files(dir.path()).len()), (2, 3));
}

#[test]
fn a_replaced_file_has_the_usual_permissions_and_a_killed_runs_draft_goes() {
    let dir = tempdir().unwrap();
    let permissions = |name| fs::metadata(dir.path().join(name)).unwrap().permissions();
    fs::write(dir.path().join(".metrics.csv.partial"), "step,epoch,lo").unwrap();
    let usual = permissions(".metrics.csv.partial");
    finished_run::<CsvLogger>(dir.path(), 0.0);
    assert_eq!((files(dir.path()).len(), permissions("metrics.csv")), (1, usual));
}

#[test]
fn a_last_line_that_no_logger_began_does_not_pass_for_one_cut_short() {
    let cases: [(&mut dyn Logger, _, _); 3] = [
        (&mut JsonLinesLogger::new(), "metrics.jsonl", r#"{"step":1,"accuracy":0.9}"#),
        (&mut JsonLinesLogger::new(), "metrics.jsonl", "notes"),
        (&mut CsvLogger::new(), "metrics.csv", "step,epoch,a\n1,0,1\nthe best run so far"),
    ];
    for (logger, file, text) in cases {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join(file), text).unwrap();
        let outcome = logger.open(&RunInfo::new(dir.path()));
        assert_eq!(read(dir.path(), file), text);
        assert!(outcome.unwrap_err().to_string().contains("move it away"));
    }
}

#[test]
fn a_linked_event_file_is_rewound_like_any_other() {
    let dir = tempdir().unwrap();
    let mut logger = open(TensorBoardLogger::new(), dir.path());
    train(&mut logger, 1..=2, 0.0);
    logger.flush().unwrap();
    let (file, checkpointed) = files(dir.path()).pop_first().unwrap();
    train(&mut logger, 3..=4, 0.0);
    logger.close(Status::Failed).unwrap();
    fs::hard_link(&file, dir.path().join("backup")).unwrap();
    resume(logger, dir.path(), 2);
    assert_eq!(fs::read(file).unwrap(), checkpointed);
}
