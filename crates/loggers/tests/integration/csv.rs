use std::fs;

use fulmen_core::Error;
use fulmen_core::logger::{Logger, RunInfo, Status};
use fulmen_loggers::CsvLogger;
use tempfile::tempdir;

use crate::harness::{AWKWARD_NAMES, awkward_values, log, open, read, resume, train};

const FILE: &str = "metrics.csv";

#[test]
fn late_names_and_odd_values_survive_a_resume() {
    let dir = tempdir().unwrap();
    let mut logger = open(CsvLogger::new(), dir.path());
    log(&mut logger, 1, &[("a", 1e-9)]);
    log(&mut logger, 2, &[("b", f64::INFINITY), ("a", f64::NAN)]);
    log(&mut logger, 10, &[("b", f64::NEG_INFINITY)]);
    logger.close(Status::Interrupted).unwrap();
    resume(logger, dir.path(), 10).close(Status::Completed).unwrap();
    assert_eq!(read(dir.path(), FILE), "step,epoch,a,b\n1,0,1e-9,\n2,0,NaN,inf\n10,1,,-inf\n");
}

#[test]
fn awkward_names_keep_harmless_columns_of_their_own() {
    let dir = tempdir().unwrap();
    let mut values = awkward_values();
    for step in 1..=2 {
        let mut logger = resume(CsvLogger::new(), dir.path(), step - 1);
        log(&mut logger, step, &values);
        logger.close(Status::Completed).unwrap();
        values.reverse();
    }
    assert_eq!(read(dir.path(), FILE).lines().count(), 3);
    let mut reader = csv::Reader::from_path(dir.path().join(FILE)).unwrap();
    let header = reader.headers().unwrap().clone();
    assert_eq!(header.iter().collect::<std::collections::HashSet<_>>().len(), AWKWARD_NAMES.len() + 2);
    for title in &header {
        assert!(!title.starts_with(['=', '+', '-', '@', '\t', ' ']) && !title.contains(';'), "{title}");
    }
    for record in reader.records() {
        let cells: Vec<f64> = record.unwrap().iter().skip(2).map(|cell| cell.parse().unwrap()).collect();
        assert_eq!(cells, values.iter().map(|(_, value)| *value).collect::<Vec<_>>());
    }
}

#[test]
fn a_file_saved_by_a_spreadsheet_is_continued() {
    for saved in [
        "\u{feff}step,epoch,loss,'=x\r\n1,0,1.5,\r\n2,0,2.5,1E-09\r\n",
        "step;epoch;loss;'=x\r\n1;0;1,5;\r\n2;0;2,5;1,00E-09\r\n;;;\r\n",
        "\"step\"\t\"epoch\"\t\"loss\"\t\"'=x\"\n\n1\t0\t1.5\n2\t0\t2.5\t1e-9\n",
        "step, epoch, loss, =x,\r1.0,0.0,1.5,,\r2.0,0.0,2.5,1e-9,\r",
        "step,epoch,loss,'=x\r\n1,0,1.5,\r\n2,0,2.5,1e-9",
        "\u{feff};;;\r\n\r\n\"step\" ; epoch;loss;'=x\r\n1;0;1,5;\r\n2;0;2,5;1e-9\r\n",
        "step|epoch|loss|'=x\n1|0|1.5|\n2|0|2.5|1e-9\n",
    ] {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join(FILE), saved).unwrap();
        let mut logger = resume(CsvLogger::new(), dir.path(), 2);
        log(&mut logger, 3, &[("=x", 7.0), ("loss", 3.5)]);
        logger.close(Status::Completed).unwrap();
        let expected = "step,epoch,loss,'=x\n1,0,1.5,\n2,0,2.5,1e-9\n3,0,3.5,7.0\n";
        assert_eq!(read(dir.path(), FILE), expected, "{saved:?}");
    }
}

#[test]
fn a_file_that_cannot_be_continued_is_refused_and_kept() {
    for (saved, cause) in [
        (&b"\xff\xfes\0t\0e\0p\0"[..], "line 1: the header is not UTF-8"),
        (b"My run\nstep,epoch,loss\n", "line 1: the header must come first"),
        (b"sep=;\nstep;epoch;loss\n", "line 1: the header must come first"),
        (b"epoch;step;loss\n0;1;1\n", "line 1: the header must come first, and start with `step`"),
        (b"step\tepoch\ta\n1\t0\t1,234\n", "\"1,234\" in column 3"),
        (b"step,epoch,a,a\n", "two columns have the title \"a\""),
        (b"step,epoch,a\n1,0,#NAME?\n", "line 2: \"#NAME?\" in column 3 is not a plain number"),
        (b"step,epoch,a\n1,0,\"1,234\"\n", "\"1,234\" in column 3"),
        (b"step,epoch,a\n1,0,1,5\n", "\"5\" in column 4 has no title"),
        (b"step,epoch,a\n2,0,1\n1,0,1\n", "line 3: step 1 follows step 2"),
        (b"step,epoch,a\n1,0,1\nTotal,,1\n", "the step \"Total\" is not a whole number"),
    ] {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join(FILE), saved).unwrap();
        let mut logger = CsvLogger::new();
        let error = logger.open(&RunInfo::new(dir.path())).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::Config(text)) if text.contains(cause)), "{error}");
        logger.close(Status::Failed).unwrap();
        assert_eq!(fs::read(dir.path().join(FILE)).unwrap(), saved);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}

#[test]
fn a_second_run_starts_with_its_own_columns() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let mut logger = open(CsvLogger::new(), first.path());
    log(&mut logger, 5, &[("other", 1.0)]);
    logger.close(Status::Completed).unwrap();
    let mut logger = open(logger, second.path());
    train(&mut logger, 1..=1, 0.0);
    logger.close(Status::Completed).unwrap();
    assert_eq!(read(second.path(), FILE), "step,epoch,loss\n1,0,1.0\n");
}
