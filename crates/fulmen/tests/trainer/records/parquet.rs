//! Parquet as pyarrow writes it. `fixtures/data/write.py` makes the files.

use std::fs;

use super::*;

fn numbered() -> Result<Records<Numbered>, Error> {
    Records::parquet([fixture("data/numbered")])
}

#[test]
fn each_row_is_read_once_under_every_codec() -> Result<()> {
    assert_reads_each_row_once(&numbered()?, 600)
}

#[test]
fn a_shuffled_stream_resumes_after_every_step() -> Result<()> {
    assert_shuffles_and_resumes(&numbered()?)
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Picture {
    bytes: Vec<u8>,
    path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Animal {
    Cat,
    Dog,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Example {
    #[serde(rename = "class")]
    label: Animal,
    offset: f32,
    text: String,
    tokens: Vec<u32>,
    score: Option<f32>,
    image: Picture,
}

fn rows<T: serde::de::DeserializeOwned + Send + 'static>() -> Result<Vec<T>, Error> {
    let (sender, rows) = std::sync::mpsc::channel();
    let source = Records::<T>::parquet([fixture("data/types.parquet")])?.source()?;
    items_of(source.transform(move |row, _| Ok(sender.send(row).map_or(0, |()| 1))))?;
    Ok(rows.try_iter().collect())
}

#[test]
fn lists_structs_bytes_dictionaries_and_nulls_arrive_as_they_are() -> Result<()> {
    let expected = [
        Example {
            label: Animal::Cat,
            offset: 1.0,
            text: "naïve\ntext".into(),
            tokens: vec![1, 70_000],
            score: Some(0.5),
            image: Picture { bytes: vec![0, 255], path: Some("a.png".into()) },
        },
        Example {
            label: Animal::Dog,
            offset: -1.0,
            text: String::new(),
            tokens: vec![],
            score: None,
            image: Picture { bytes: vec![], path: None },
        },
    ];
    assert_eq!(rows::<Example>()?, expected);
    Ok(())
}

#[test]
fn a_value_that_does_not_fit_its_field_is_refused() {
    macro_rules! refused {
        ($field:ident: $type:ty, $($part:expr),*) => {{
            #[derive(Deserialize)]
            #[allow(dead_code)]
            struct Row { $field: $type }
            assert_fails(rows::<Row>(), &["types.parquet", $($part),*]);
        }};
    }
    refused!(score: f32, "row 2", "score", "make its field an `Option`");
    refused!(score: Option<i64>, "row 1", "score");
    refused!(tokens: Vec<u16>, "row 1", "tokens");
    refused!(offset: u32, "row 2", "offset");
    refused!(offset: bool, "row 1", "offset");
    refused!(spans: Vec<u8>, "row 2", "spans");
    refused!(spans: Option<[u8; 2]>, "row 1", "longer than its field");
    refused!(note: String, "row 2", "note");
    refused!(label: String, "row 2", "label");
    refused!(label: Animal, "row 2", "label");
    refused!(text: f32, "row 1", "text");
    refused!(txet: String, "none of the columns [\"txet\"]", "\"text\"");
}

#[test]
fn a_corrupt_page_is_named_or_spoils_only_the_rows_that_need_it() -> Result<()> {
    let (dir, mut bytes) = (tempfile::tempdir()?, fs::read(fixture("data/pages.parquet"))?);
    let path = dir.path().join("pages.parquet");
    fs::write(&path, &bytes[..bytes.len() - 10])?;
    assert_fails(Records::<Numbered>::parquet([&path]), &["pages.parquet", "not a whole Parquet file"]);

    let at = bytes
        .windows(8)
        .position(|it| it == [300_i32.to_le_bytes(), 301_i32.to_le_bytes()].concat())
        .unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes)?;
    let records = Records::<Numbered>::parquet([&path])?;
    assert_fails(items_of(ids(records.source()?)), &["pages.parquet, row 257", "corrupt"]);
    let expected = Vec::from_iter((0..256).chain(512..1024));
    assert_eq!(items_of(ids(records.source()?.skip_corrupt()))?, expected);
    for partitions in [1, 3] {
        assert_eq!(
            sorted(items_of(ids(records.stream(partitions).shuffle_buffer(100).source()?.skip_corrupt()))?),
            expected
        );
    }
    Ok(())
}
