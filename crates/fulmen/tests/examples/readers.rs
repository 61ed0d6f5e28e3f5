//! `fulmen::files` on files as people save them, and on broken ones.

mod encodings;
mod misreads;
mod settings;

use std::fs::File;

use fulmen::files::{Csv, Idx, Table, read_text, read_text_unchanged};

use crate::process::{Scratch, gzip, idx, utf16};

fn table(file: impl AsRef<[u8]>, label_column: Option<&str>) -> Result<Table<usize>, String> {
    let read = || {
        label_column.into_iter().fold(Csv::from_bytes("a.csv", file.as_ref())?, Csv::label).classification()
    };
    read().map_err(|error| error.to_string())
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let text = "1.5,-2,né\n3,0.25,cat\n";
    let clean = table(text, None).unwrap();
    assert_eq!(clean.classes(), ["cat", "né"]);
    assert_eq!(clean.rows().collect::<Vec<_>>(), [(&[1.5, -2.0][..], 1), (&[3.0, 0.25][..], 0)]);
    for saved in [
        "\u{feff}1.5,-2,né\r\n\r\n3,0.25,cat",
        "a,b,kind\r1.5,-2,né\r3,0.25,cat\r",
        "sep=;\nWeights;;\n;;\na;b;kind\n1,5;-2;né\n3;0,25;cat\n;;\n",
        "1,5\t−2\tné\n3\t0,25\tcat\n",
        "Label, a, b,\nné, 1.5, -2,\ncat, 3, 2.5e-1,\n",
        "\"\",\"a\",\"b\",\"kind\"\n\"1\",\"1,5\",\"-2\",\"né\"\n\"2\",\"3\",\"0,25\",\"cat\"\n",
        "1.5,-2,ne\u{301}\n3,0.25,cat\n",
        "2023,2024,class\n1.5,-2,né\n3,0.25,cat\n",
    ] {
        assert_eq!(table(saved, None).as_ref(), Ok(&clean), "{saved:?}");
    }
    for saved in [utf16(text), gzip(text.as_bytes()), b"1.5,-2,n\xe9\n3,0.25,cat\n".to_vec()] {
        assert_eq!(table(&saved, None).as_ref(), Ok(&clean), "{saved:?}");
    }
    assert_eq!(table("né,1.5,-2\ncat,3,0.25\n", Some("1")).as_ref(), Ok(&clean));
    assert_eq!(table("a,Kind,b\n1.5,né,-2\n3,cat,0.25\n", Some("kind")).as_ref(), Ok(&clean));
}

#[test]
fn numeric_labels_sort_by_value_and_a_counting_header_is_no_row() {
    let read =
        table("0,1,2,3,4,5,6,7\n1,1,1,1,1,1,1,10\n1,1,1,1,1,1,1,9.0\n1,1,1,1,1,1,1,9\n", None).unwrap();
    assert_eq!(read.classes(), ["9", "10"]);
    assert_eq!(read.rows().map(|(_, class)| class).collect::<Vec<_>>(), [1, 0, 0]);
}

#[test]
fn labels_that_differ_only_in_their_spaces_are_one_class() {
    assert_eq!(table("1,red fox\n2,red\u{a0}fox\n3,owl\n", None).unwrap().classes(), ["owl", "red fox"]);
}

#[test]
fn a_regression_takes_any_number_and_leaves_out_the_ignored_columns() {
    let houses = |text: &str| Csv::from_bytes("a.csv", text.as_bytes()).unwrap().ignore("Street").ignore("5");
    let text = "id;street;m2;price;note\n1;Elm;80;2,5;damp\n2;\"Oak; 3\";95,5;-3;\n";
    let table = houses(text).regression().unwrap();
    assert_eq!(table.rows().collect::<Vec<_>>(), [(&[80.0][..], 2.5), (&[95.5][..], -3.0)]);
    for (file, message) in [
        (
            houses(&text.replace("-3", "NA")),
            "line 3, column 4 (`price`): expected a finite number, found `NA`",
        ),
        (houses(&text.replace("-3", "3.000")), "`3.000` on line 3 has a point"),
        (houses(&text.replace(";-3;", "")), "line 3 has 3 cells"),
        (houses(text).label("street"), "its label column is ignored"),
        (houses(text).ignore("prize"), "did you mean `price`?"),
    ] {
        let error = file.regression().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_broken_table_is_refused_with_its_line() {
    for (text, message) in [
        ("1,2,a\r\n\r\n\r\n3,b\r\n", "a.csv: line 4 has 2 cells, but line 1 has 3"),
        ("x,y,label\n1,2,a\n3,oops,b\n", "line 3, column 2 (`y`): expected a finite number, found `oops`"),
        ("1,oops,a\n3,4,b\n", "line 1, column 2: expected a finite number"),
        ("1,2,a\n,4,b\n", "line 2, column 1: expected a finite number, found nothing"),
        ("1,2,a\n3,NaN,b\n", "found `NaN`"),
        ("1,2,a\n3,1e60,b\n", "found `1e60`"),
        ("1,2,a\n3,4,NA\n", "line 2, column 3: expected a label"),
        ("1,2,a\n3,4,\"b\n5,6,a\n", "close its quote"),
        ("1,2,0.5\n", "`0.5` is a fraction"),
        ("1,2,0\n3,4,0\n", "the same label in column 3"),
        ("1.234;a\n1,5;b\n", "`1,5` on line 2 has a comma, but `1.234` on line 1 has a point"),
        ("1,234\ta\n5\tb\n", "decimals or thousands"),
        ("1,2,a\n3,4,b\n4,6,Grand Total\n", "line 3 holds the totals"),
        ("x,label\n", "a header and no rows"),
        ("1\n2\n", "no rows of numbers and a label"),
        ("PK\u{3}\u{4}", "workbook"),
    ] {
        let error = table(text, None).unwrap_err();
        assert!(error.contains(message), "{text:?}: {error}");
    }
    assert!(table("1,a\n3,b\n5,total\n", None).is_ok() && table("1,a\n3,b\n4,c\n", None).is_ok());
    assert!(table("x,kind\n1,a\n", Some("kinds")).unwrap_err().contains("did you mean `kind`?"));
}

#[test]
fn a_broken_idx_file_is_refused_with_its_cause() {
    let (scratch, whole) = (Scratch::new(), idx(&[2, 3], &[1, 2, 3, 4, 5, 6]));
    let read = |bytes: &[u8]| Idx::read(scratch.write("a.idx", bytes));
    let array = read(&gzip(&whole)).unwrap();
    assert_eq!((array.shape(), array.values()), (&[2, 3][..], &[1, 2, 3, 4, 5, 6][..]));
    for file in [gzip(&whole), whole.clone()] {
        for length in 0..file.len() {
            let error = read(&file[..length]).unwrap_err().to_string();
            assert!(error.contains("a.idx: it is truncated"), "{length} bytes: {error}");
        }
    }
    for (file, message) in [
        (idx(&[u32::MAX; 3], &[0]), "more than the limit of 1024 MiB"),
        (idx(&[1 << 30], &[0]), "holds 1 of the 1073741824 values"),
        (gzip(&idx(&[2], &[0; 1 << 20])), "more than the 2 values"),
        (idx(&[0, 28, 28], &[]), "it is empty"),
        (vec![0, 0, 0x0d, 1], "type 0x0d"),
        (b"<html>".to_vec(), "not an IDX file"),
    ] {
        let error = read(&file).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn text_past_the_limit_is_refused_packed_or_not() {
    let scratch = Scratch::new();
    let bomb = scratch.write("bomb.gz", gzip(&[b'a'; 1 << 20]).repeat(512));
    let sparse = scratch.path("sparse.txt");
    File::create(&sparse).unwrap().set_len((256 << 20) + 1).unwrap();
    for path in [bomb, sparse] {
        assert!(read_text(path).unwrap_err().to_string().contains("limit of 256 MiB"));
    }
}

fn texts(file: &str, column: Option<&str>) -> Result<Vec<(String, String)>, String> {
    let texts = Csv::from_bytes("a.csv", file.as_bytes()).and_then(|file| file.texts(column));
    let texts = texts.map_err(|error| error.to_string())?;
    Ok(texts.rows().map(|(text, class)| (text.to_owned(), texts.classes()[class].clone())).collect())
}

#[test]
fn labelled_texts_read_the_same_however_they_were_saved() {
    let expected =
        [("1, 2; 3 \"go\"\n4", "yes"), ("a 5\" disk", "0")].map(|(a, b)| (a.to_owned(), b.to_owned()));
    for saved in [
        "text,label\n\"1, 2; 3 \"\"go\"\"\n4\",yes\n\"a 5\"\" disk\",0\n",
        "\u{feff}Reviews\r\n\r\nLabel;Text;stars\r\nyes;\"1, 2; 3 \"\"go\"\"\r\n4\";\r\n0.0;a 5\" disk;3\r\n;;\r\n",
        "\tbody\tclass\n0\t\"1, 2; 3 \"\"go\"\"\n4\"\tyes\n1\ta 5\" disk\t0",
    ] {
        assert_eq!(texts(saved, None).as_deref(), Ok(&expected[..]), "{saved:?}");
    }
    assert_eq!(texts("title,text,label\na,b,c\n", Some("Title")), Ok(vec![("a".to_owned(), "c".to_owned())]));
}

#[test]
fn labelled_texts_that_would_be_misread_are_refused() {
    for (saved, part) in [
        ("label,text\na,\"open\nb,fine\nc,\"closed\"\n", "line 2 has a quote that is not closed"),
        ("label,text\na,fine\nb,\"open\nc,fine\n", "line 3 has a quote that is not closed"),
        ("label,text\na,one, two\n", "line 2 has 3 cells"),
        ("text,label\none\ntwo,a\n", "line 2 ends after 1 of 2 cells"),
        ("text,label\n,a\n", "line 2 has no text"),
        ("text,label\nfine,NA\n", "line 2: expected a label"),
        ("good film,yes\nbad film,no\n", "add a header"),
        ("title,body,label\na,b,c\n", "one of `title`, `body`"),
        ("text,label\n", "no rows"),
    ] {
        let message = texts(saved, None).unwrap_err();
        assert!(message.contains(part), "{saved:?}: {message}");
    }
}

#[test]
fn an_unchanged_text_loses_only_its_byte_order_mark() {
    let (scratch, text) = (Scratch::new(), "a \r\n\r\u{feff}b\n");
    assert_eq!(read_text_unchanged(scratch.write("a.txt", utf16(text))).unwrap(), text);
}
