//! What a caller can say about a CSV file.

use fulmen::files::Csv;

fn csv(file: &str) -> Csv {
    Csv::from_bytes("a.csv", file.as_bytes()).unwrap()
}

fn rows(file: &Csv) -> Vec<Vec<f32>> {
    file.regression().unwrap().rows().map(|(features, label)| [features, &[label]].concat()).collect()
}

fn texts(file: &Csv, column: Option<&str>) -> Vec<String> {
    let texts = file.texts(column).unwrap();
    texts.rows().map(|(text, class)| format!("{text}={}", texts.classes()[class])).collect()
}

#[test]
fn header_overrides_what_is_detected() {
    let years = csv("2019,2020,2021\n1,2,3\n").header(true);
    assert_eq!(rows(&years), [[1.0, 2.0, 3.0]]);
    assert_eq!(rows(&years.label("2019").ignore("2")), [[3.0, 1.0]]);
    assert_eq!(rows(&csv("0,1,2,3,4,5,6,7\n1,1,1,1,1,1,1,1\n").header(false)).len(), 2);
    assert_eq!(rows(&csv(",,,y\n1,2,3,4\n").header(true)), [[2.0, 3.0, 4.0]]);
    assert_eq!(csv("1,target\n2,decoy\n").header(false).classification().unwrap().rows().len(), 2);
}

#[test]
fn skipped_lines_keep_the_others_numbers() {
    let file = csv("\"Trees\n3,4\nx,y\ncm,kg\n1,2\n5,oops").skip_rows(2).skip_line(4);
    assert!(file.regression().unwrap_err().to_string().contains("line 6, column 2 (`y`)"));
    assert_eq!(rows(&file.skip_line(6)), [[1.0, 2.0]]);
}

#[test]
fn named_markers_replace_the_usual_ones() {
    let file = || csv("1,2\n-999.0,3\n4,?\n5,\n").missing_value("-999").missing_value("?");
    assert!(file().regression().unwrap_err().to_string().contains("line 2, column 1"));
    assert_eq!(rows(&file().drop_missing(true)), [[1.0, 2.0]]);
    assert_eq!(csv("1,NA\n2,ZA\n").missing_value("?").classification().unwrap().classes(), ["NA", "ZA"]);
}

#[test]
fn only_the_columns_that_are_read_can_miss_a_value() {
    assert_eq!(rows(&csv("x,note,y\n1,NA,2\n3,,4\nNA,a,5\n").ignore("note").drop_missing(true)).len(), 2);
}

#[test]
fn settings_that_do_not_fit_the_file_are_refused() {
    let file = || csv("1,2\n3,4\n");
    for (file, part) in [
        (file().skip_line(0), "no line 0"),
        (file().skip_line(3), "from 1 to 2"),
        (file().skip_rows(2), "none of its 2 lines"),
        (file().delimiter('§'), "ASCII"),
        (file().delimiter('"'), "no quote"),
        (file().delimiter(';'), "set `delimiter`"),
        (file().header(false).label("x"), "no column `x`"),
        (
            csv("x,y,z\n1,,2\n3,,4\n").drop_missing(true),
            "every row has a missing value, from line 2, column 2",
        ),
        (csv("1,2,3\n4,5\n").drop_missing(true), "line 2 has 2 cells"),
    ] {
        let message = file.regression().unwrap_err().to_string();
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn texts_take_the_same_settings() {
    let expected = ["one, two=target", "NA=decoy"];
    assert_eq!(texts(&csv("one, two\ttarget\nNA\tdecoy\n").header(false), None), expected);
    assert_eq!(texts(&csv("body;kind\none, two;target\nNA;decoy\n").header(true), None), expected);
    let file = csv("7:target:one, two\n8:decoy:NA\n").header(false).delimiter(':').label("2");
    assert_eq!(texts(&file, Some("3")), expected);
    let file = csv("\"Mail\ntext|label\none, two|target\n|decoy\nthree|?\nNA|decoy\n");
    assert_eq!(texts(&file.skip_rows(1).missing_value("?").drop_missing(true), None), expected);
}
