//! A table that cannot be read as it is gets a message with a setting, and that setting's flag reads it.

use std::process::Command;

use crate::process::{Scratch, gzip};

/// Thirty rows of three classes, as `row` writes each index and label.
fn rows(row: impl Fn(usize, &str) -> String) -> String {
    (0..30).map(|index| row(index, ["ash", "elm", "oak"][index % 3]) + "\n").collect()
}

fn plain_rows() -> String {
    rows(|index, label| format!("{index}.5,{},{label}", index % 4))
}

/// What a run on `file` says.
fn messages(scratch: &Scratch, file: &str, flags: &str) -> String {
    scratch.write("a.csv", file);
    let output = scratch.output(&format!("classify --data a.csv --fast-dev-run {flags}"));
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{messages}");
    messages
}

#[track_caller]
fn assert_remedy(file: &str, parts: &[&str], flags: &str) -> String {
    let scratch = Scratch::new();
    scratch.write("a.csv", file);
    scratch.refuses("classify --data a.csv --fast-dev-run", 1, parts);
    let messages = messages(&scratch, file, flags);
    assert!(messages.contains("read 30 rows, with 3 classes"), "{messages}");
    messages
}

#[test]
fn a_header_of_years_is_declared() {
    assert_remedy(&format!("2019,2020,tree\n{}", plain_rows()), &["line 1", "`header`"], "--header true");
}

#[test]
fn a_first_line_that_is_no_header_is_skipped() {
    assert_remedy(&format!("30,2\n{}", plain_rows()), &["line 1", "`skip_line`"], "--skip-line 1");
    let file = format!("30,2,ash,elm,oak\n{}", plain_rows());
    assert_remedy(&file, &["line 1", "`skip_line`"], "--skip-line 1");
    let file = format!("\"Trees\nyear,2024\n\nplots,3\n{}", plain_rows());
    assert_remedy(&file, &["line 1", "close its quote"], "--skip-rows 4");
}

#[test]
fn a_row_of_units_is_skipped() {
    assert_remedy(
        &format!("x,y,label\ncm,kg,\n{}", plain_rows()),
        &["line 2", "`skip_line`"],
        "--skip-line 2",
    );
}

#[test]
fn rows_with_missing_values_are_dropped_and_counted() {
    let file = format!("{}1,NA,ash\n2,3,\n", plain_rows());
    let messages = assert_remedy(&file, &["line 31", "`drop_missing`"], "--drop-missing");
    assert!(messages.contains("dropped 2 of 32 rows for a missing value, from line 31"), "{messages}");
    let file = format!("{}1,?,ash\n-999,3,elm\n", plain_rows());
    assert_remedy(&file, &["`missing_value`"], "--missing-value ? --missing-value -999 --drop-missing");
}

#[test]
fn a_class_that_looks_like_a_missing_value_is_declared() {
    let file = plain_rows().replace("elm", "NA");
    assert_remedy(&file, &["line 2", "`missing_value`"], "--missing-value ?");
}

#[test]
fn an_empty_last_column_is_ignored() {
    for header in ["x,y,label,note", "x,y,tree,note"] {
        for end in [",", ""] {
            let file = format!("{header}\n{}", rows(|index, label| format!("{index},1,{label}{end}")));
            assert_remedy(&file, &["column 4 (`note`)", "ignore the column"], "--ignore-column note");
        }
    }
}

#[test]
fn another_delimiter_is_declared() {
    assert_remedy(&plain_rows().replace(',', ":"), &["`delimiter`"], "--delimiter :");
    let file = rows(|index, label| format!("{index}{}1\t{label}", ["\t", "\t\t"][index % 2]));
    assert_remedy(&file, &["`delimiter`"], "--delimiter space");
}

#[test]
fn the_settings_are_kept_with_the_run() {
    let scratch = Scratch::new();
    scratch.write("a.csv", format!("1:2:tree\ncm:kg:\n{}NA:1:ash\n", plain_rows().replace(',', ":")));
    scratch.write("a.toml", "header = true\ndelimiter = ':'\nskip_line = [2]\ndrop_missing = true\n");
    scratch.run("classify --data a.csv --config a.toml --max-epochs 1 --run-dir a");
    assert_eq!(scratch.run("classify predict --run-dir a").lines().count(), 6);
}

#[test]
fn doubtful_classes_get_a_warning() {
    let scratch = Scratch::new();
    for (end, warning) in [
        ("1,2,oa", "line 31 is the only row of the class `oa`"),
        ("1,2,Oak\n3,4,Oak", "the labels `Oak` and `oak` are two classes"),
        ("1,2,01\n3,4,1", "the labels `01` and `1` are two classes"),
    ] {
        let messages = messages(&scratch, &(plain_rows() + end), "");
        assert!(messages.contains(warning), "{messages}");
    }
}

#[test]
fn a_doubtful_reading_gets_a_warning() {
    let scratch = Scratch::new();
    for (file, warning) in [
        (format!("7.5,2,fir\n{}", plain_rows()), "line 1 may be a header or a row"),
        (
            rows(|index, label| format!("{}.250;870;{label}", index + 1)),
            "`1.250` on line 1 is read as a fraction",
        ),
        (
            format!("x,label,label\n{}", rows(|index, _| format!("{index},{0},{0}", index % 3))),
            "column 3 (`label`) has the labels' header",
        ),
    ] {
        let messages = messages(&scratch, &file, "");
        assert!(messages.contains(warning), "{messages}");
    }
    let messages = messages(&scratch, &plain_rows(), "");
    assert!(!messages.contains("a.csv"), "{messages}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_huge_row_is_refused_within_four_gigabytes() {
    let scratch = Scratch::new();
    scratch.write("a.csv.gz", gzip(&[b','; 1 << 20]).repeat(255));
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -v 4000000; exec \"$0\" --data a.csv.gz"]).current_dir(scratch.path(""));
    let output = shell.arg(scratch.command("classify").get_program()).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{messages}");
    assert!(messages.contains("limit of 1000000 cells"), "{messages}");
}

#[test]
fn a_regression_takes_the_same_flags() {
    let scratch = Scratch::new();
    scratch.write("a.csv", format!("2019:2020\n{}", rows(|index, _| format!("{index}:{}", index % 4))));
    let output =
        scratch.output("k_fold --data a.csv --folds 31 --delimiter : --header true --label-column 2019");
    assert!(String::from_utf8_lossy(&output.stderr).contains("give 2 to the 30 rows"), "{output:?}");
}
