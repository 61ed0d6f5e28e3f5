//! Files that invite a reader to drop a row, to invent one, or to merge two labels.

use fulmen::files::Csv;

use super::{table, texts};

/// Twelve rows of two features, whose labels take turns.
fn rows(labels: &[&str]) -> String {
    (0..12).map(|row| format!("{}.5,{},{}\n", row % 5, row % 7, labels[row % labels.len()])).collect()
}

fn without_notes(file: &str) -> Result<usize, String> {
    let table = Csv::from_bytes("a.csv", file.as_bytes()).unwrap().ignore("note").classification();
    table.map(|table| table.rows().len()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, String>, parts: &[&str]) {
    let message = outcome.unwrap_err();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn an_open_quote_in_an_ignored_column_is_refused() {
    let file = |note: &str, later: &str| format!("x,label,note\n1,a,\n2,b,{note}\n3,a,{later}\n4,b,\n");
    assert_refused(without_notes(&file("\"big one", "")), &["line 3", "close its quote"]);
    assert_refused(without_notes(&file("\"big one", "\"small\"")), &["line 3", "close its quote"]);
    assert_eq!(without_notes(&file("\"big\none, 2\"", "\"a\" 5\" disk")), Ok(4));
}

#[test]
fn two_stray_quotes_do_not_swallow_the_rows_between_them() {
    assert_refused(without_notes("x,label,note\n1,a,\n2,b,\"big\n3,a,\n4,b,5\"\n"), &["lines 3 to 5"]);
    assert_refused(without_notes("note,x,label\nok,1,a\n\",2,b\n\",3,b\n"), &["lines 3 to 4"]);
}

#[test]
fn a_file_that_ends_inside_a_quote_is_refused() {
    assert_refused(table("1,\"cat\"\n2,\"dog\"\n3,\"ca", None), &["line 3", "close its quote"]);
}

#[test]
fn labels_with_a_thousands_separator_stay_apart() {
    assert_eq!(table(rows(&["1", "\"1,000\"", "500"]), None).unwrap().classes(), ["1", "500", "1,000"]);
}

#[test]
fn labels_with_leading_zeros_stay_apart_in_any_order() {
    for labels in [["01", "001", "2"], ["2", "001", "01"]] {
        assert_eq!(table(rows(&labels), None).unwrap().classes(), ["001", "01", "2"]);
    }
    let labels = texts("text,label\na,01\nb,1\n", None).unwrap().into_iter().map(|(_, label)| label);
    assert_eq!(labels.collect::<Vec<_>>(), ["01", "1"]);
}

#[test]
fn long_whole_numbers_stay_apart() {
    let labels = ["9007199254740992", "9007199254740993"];
    assert_eq!(table(rows(&labels), None).unwrap().classes(), labels);
}

#[test]
fn two_spellings_that_may_be_one_number_are_refused() {
    for [one, other] in [["1", "1.000"], ["1E2", "10E1"], ["1000", "1e3"]] {
        let parts = [&format!("`{one}` on line 1"), &format!("`{other}`"), "spell them alike"];
        assert_refused(table(rows(&[one, other, "7"]), None), &parts);
    }
    assert_refused(table("2;1\n3;1,000\n4;7\n", None), &["spell them alike"]);
}

#[test]
fn whole_numbers_may_be_written_as_floats() {
    for labels in [&["0", "1", "1.0", "+1", "-0.00"][..], &["0.000", "1.000"], &["0.0e+00", "1.0e+00"]] {
        assert_eq!(table(rows(labels), None).unwrap().classes(), ["0", "1"]);
    }
}

#[test]
fn a_header_of_numbers_does_not_become_a_row() {
    for file in [
        format!("2019,2020,species\n{}", rows(&["a", "b", "c"])),
        format!("0,1,2\n{}", rows(&["1", "2"])),
        "2019,2020,y\n1,2,0\n3,4,1\n".to_owned(),
    ] {
        assert_refused(table(file, None), &["line 1 may be a header or a row", "`header`"]);
    }
    let years = Csv::from_bytes("a.csv", format!("2019,2020,2021\n{}", rows(&["0.5"])).as_bytes()).unwrap();
    assert_refused(years.regression().map_err(|error| error.to_string()), &["line 1 may be a header"]);
}

#[test]
fn a_first_row_does_not_become_a_header_or_a_title() {
    for first in ["1,2,target", "NA,NA,decoy", "?,?,decoy", "unknown,unknown,decoy", "NA,NA,rare", ",,decoy"]
    {
        let file = format!("{first}\n{}", rows(&["decoy", "target"]));
        assert_refused(table(file, None), &["line 1 may be a header or a row", "`header`"]);
    }
    assert_eq!(table(format!("x,y,target\n{}", rows(&["decoy", "target"])), None).unwrap().rows().len(), 12);
}

#[test]
fn a_header_that_names_only_the_labels_does_not_become_a_title() {
    assert_refused(table("label,,\n0,5,7\n1,6,8\n", None), &["line 1 may be a header", "`header`"]);
}

#[test]
fn ordinary_first_rows_are_not_doubted() {
    for (first, count) in [("x1,x2,y", 12), ("0,1,y", 13), ("2019,2020,n", 13), ("1.5,2,rare", 13)] {
        let table = table(format!("{first}\n{}", rows(&["y", "n"])), None);
        assert_eq!(table.map(|table| table.rows().len()), Ok(count), "{first}");
    }
}

#[test]
fn a_repeated_header_of_numbers_does_not_become_a_row() {
    let file = format!("2019,2020,class\n{}", rows(&["a", "b"])).repeat(2);
    assert_refused(table(file, None), &["line 14 repeats the header", "`skip_line`"]);
}

#[test]
fn a_text_does_not_become_a_header() {
    for file in ["one,decoy\ntwo,target\nthree,decoy\n", "one,target\ntwo,target\nthree,decoy\n"] {
        assert_refused(texts(file, None), &["line 1 may be a header or a row"]);
    }
    assert_eq!(texts("text,target\none,target\ntwo,decoy\n", None).unwrap().len(), 2);
}

#[test]
fn a_repeated_header_does_not_become_a_text() {
    assert_refused(texts("text,label\na,x\ntext,label\nb,y\n", None), &["line 3 repeats the header"]);
}

#[test]
fn a_quoted_header_after_a_space_still_names_the_labels() {
    assert_eq!(table("\"x\", \"label\", \"y\"\n1, 0, 5\n2, 1, 6\n", None).unwrap().classes(), ["0", "1"]);
}

#[test]
fn aligned_columns_are_read() {
    assert_eq!(
        table("  1.5   -2  né\n   \n 30   0.25  cat \n", None),
        table("1.5,-2,né\n30,0.25,cat\n", None)
    );
    assert_refused(without_notes("x  label  note\n1  0      5\n   1      6\n"), &["line 3 has 2 cells"]);
}

#[test]
fn a_class_is_no_total() {
    for file in ["1,winter\n0,winter\n1,summer\n", "1,total\n1,partial\n0,partial\n2,total\n"] {
        assert_eq!(table(file, None).map(|table| table.rows().len()), Ok(file.lines().count()));
    }
}

#[test]
fn totals_are_refused_wherever_they_stand() {
    for (file, line) in [
        ("x,y,label\n4,6,Total\n1,2,a\n3,4,b\n", "line 2"),
        ("1,2,a\n3,4,a\n4,6,a total\n5,1,b\n2,2,b\n7,3,b total\n11,9,Grand total\n", "line 3"),
    ] {
        assert_refused(table(file, None), &[&format!("{line} holds the totals"), "`skip_line`"]);
    }
}

#[test]
fn a_row_of_means_is_refused() {
    let file = Csv::from_bytes("a.csv", b"id,x,y\n1,1,5\n2,2,6\n3,2,8\nAverage,1.67,6.33\n").unwrap();
    assert_refused(file.regression().map_err(|error| error.to_string()), &["line 5 holds the means"]);
    assert_eq!(table("1,poor\n3,good\n2,average\n7,average\n", None).unwrap().rows().len(), 4);
}

#[test]
fn a_row_may_have_a_million_cells_and_no_more() {
    let file = |cells: usize| format!("1,a{}\n2,b\n", ",".repeat(cells - 2));
    assert_eq!(table(file(1_000_000), None).unwrap().width(), 1);
    assert_refused(table(file(1_000_001), None), &["line 1", "limit of 1000000 cells"]);
}
