//! JSON Lines as tools and people write them.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;

use flate2::write::GzEncoder;

use super::*;
use crate::ranks::in_shared_folder;

fn lines(ids: Range<usize>) -> String {
    ids.map(|id| format!("{{\"id\": {id}, \"text\": \"{}\"}}\n", "é".repeat(id % 7))).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// 600 rows in a folder, as different tools write them.
fn corpus(dir: &Path) -> Result<Records<Numbered>> {
    fs::create_dir_all(dir.join("more"))?;
    fs::write(dir.join("a.jsonl"), lines(0..250).trim_end())?;
    fs::write(dir.join("b.JSONL"), format!("\u{feff}{}\n \n", lines(250..400).replace('\n', "\r\n\r\n")))?;
    fs::write(dir.join("c.jsonl"), "")?;
    fs::write(dir.join("more/d.json.gz"), [gzip(&lines(400..500)), gzip(&lines(500..600))].concat())?;
    fs::write(dir.join("._a.jsonl"), [0, 5, 22, 7])?;
    Ok(Records::json_lines([dir])?)
}

fn read(
    bytes: impl AsRef<[u8]>,
    how: fn(Records<Numbered>) -> Result<Source<Numbered>, Error>,
) -> Result<Batch, Error> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("rows.jsonl"), bytes).unwrap();
    // A message counts the lines when it is shown, which must be while the file exists.
    items_of(ids(how(Records::json_lines([dir.path().join("rows.jsonl")])?)?)).map_err(|error| match error {
        Error::Data { at, cause } => Error::Data { at, cause: anyhow::anyhow!("{cause:#}") },
        other => other,
    })
}

#[test]
fn each_row_is_read_once_however_the_files_are_cut() -> Result<()> {
    let dir = tempfile::tempdir()?;
    assert_reads_each_row_once(&corpus(dir.path())?, 600)?;
    // Every byte is the start of some partition.
    assert_eq!(sorted(read(lines(0..4), |records| records.stream(100).source())?), [0, 1, 2, 3]);
    Ok(())
}

#[test]
fn a_shuffled_stream_resumes_after_every_step() -> Result<()> {
    let dir = tempfile::tempdir()?;
    assert_shuffles_and_resumes(&corpus(dir.path())?)
}

#[test]
fn a_resumed_run_seeks_past_what_any_rank_has_read() -> Result<()> {
    in_shared_folder(|dir| {
        let path = dir.join(format!("{}.jsonl", std::process::id()));
        let text = lines(1000..2000);
        fs::write(&path, &text)?;
        let records = Records::<Numbered>::json_lines([&path])?;
        let train = |name: &str, steps| {
            let builder = continuing(&dir.join(name)).strategy("ddp").devices(2).global_batch_size(100);
            let loader = ids(records.stream(2).shuffle_buffer(20).source()?).collate(|items, _| items);
            builder.max_steps(steps).build()?.fit(steady(), loader).map(|fitted| fitted.task.slices())
        };
        let unbroken = train("unbroken", 8)?;
        train("cut", 5)?;
        // Blanking rows that both partitions are past would shift a reader that counts lines from the start.
        let (modified, half) = (path.metadata()?.modified()?, text.len() / 2);
        let mut bytes = text.into_bytes();
        [0, half + 100].into_iter().for_each(|start| bytes[start..start + 3000].fill(b' '));
        fs::write(&path, bytes)?;
        File::options().write(true).open(&path)?.set_modified(modified)?;
        assert_eq!(train("cut", 8)?, unbroken[5..]);
        Ok(())
    })
}

#[test]
fn changed_files_are_noticed_and_copies_are_not() -> Result<()> {
    let root = tempfile::tempdir()?;
    let (data, run) = (root.path().join("data"), root.path().join("run"));
    let records = corpus(&data)?;
    trained_on(&records, &run, 1)?;
    trained_on(&corpus(&root.path().join("copy"))?, &run, 2)?;

    let same_length = lines(0..250).replace("\"id\": 125", "\"id\": 521");
    fs::write(data.join("a.jsonl"), same_length.trim_end())?;
    assert_fails(
        trained_on(&Records::json_lines([&data])?, &run, 3),
        &["training data has changed", "4 file(s)"],
    );
    fs::write(data.join("a.jsonl"), lines(0..3))?;
    assert_fails(
        items_of(ids(records.stream(1).source()?.skip_corrupt())),
        &["a.jsonl", "has changed since"],
    );
    Ok(())
}

#[test]
fn a_corrupt_row_is_named_or_skipped() {
    let text = [
        lines(0..40).as_bytes(),
        b"\n{\"id\": 4\n{\"id\": \"5\"}\n{\"id\": 6, \"t\": \"\xe9\"}\n",
        lines(40..42).as_bytes(),
    ]
    .concat();
    assert_fails(read(&text, |it| it.source()), &["rows.jsonl, line 42: EOF", "at column 8"]);
    assert_fails(read(&text, |it| it.stream(3).source()), &["rows.jsonl, line 42: "]);
    let all = Vec::from_iter(0..42);
    assert_eq!(read(&text, |it| Ok(it.source()?.skip_corrupt())).unwrap(), all);
    let (kept, warnings) = diagnostics(|| {
        read(&text, |it| Ok(it.stream(3).shuffle_buffer(9).source()?.skip_corrupt())).unwrap()
    });
    assert_eq!(sorted(kept), all);
    assert!(
        warnings.contains("line 43: invalid type")
            && warnings.contains(", in `id`")
            && warnings.contains("line 44: it is not UTF-8"),
        "{warnings}"
    );
}

#[test]
fn files_that_are_no_json_lines_are_refused_with_the_cause() {
    let utf16 = Vec::from_iter(format!("\u{feff}{}", lines(0..2)).encode_utf16().flat_map(u16::to_le_bytes));
    assert_fails(read(utf16, |it| it.source()), &["rows.jsonl", "save it as UTF-8"]);
    for text in ["[{\"id\": 1}, {\"id\": 2}]", "{\n  \"id\": 1\n}", "{\"id\": 1}\r{\"id\": 2}\r"] {
        assert_fails(read(text, |it| it.source()), &["line 1", "one valid JSON value on each line"]);
    }
    assert_fails(read("{\"label\": 1}", |it| it.source()), &["line 1", "missing field `id`"]);
    for value in ["NaN", "-Infinity"] {
        assert_fails(
            read(format!("{{\"id\": 1, \"x\": {value}}}"), |it| it.source()),
            &["no NaN or Infinity"],
        );
    }
    let zipped = gzip(&lines(0..2000));
    assert_fails(
        read(&zipped[..zipped.len() / 2], |it| Ok(it.stream(1).source()?.skip_corrupt())),
        &["rows.jsonl", "truncated"],
    );
    assert_refused(read("", |it| it.source()), &["empty"]);
    assert_refused(read(lines(0..2), |it| it.stream(0).source()), &["0 partitions"]);
    assert_fails(Records::<Numbered>::json_lines(["s3://bucket/a.jsonl"]), &["not read from a bucket"]);
    assert_fails(Records::<Numbered>::json_lines(["nowhere.jsonl"]), &["nowhere.jsonl: cannot open it"]);
    assert_fails(
        Records::<Numbered>::json_lines([tempfile::tempdir().unwrap()]),
        &["no file that ends in .jsonl"],
    );
}

#[test]
fn a_pattern_takes_one_split_and_a_folder_of_several_gets_a_warning() -> Result<()> {
    let dir = tempfile::tempdir()?;
    for (name, rows) in [("train-1", 2..4), ("train-0", 0..2), ("test-0", 4..5), (".train-2", 5..6)] {
        fs::write(dir.path().join(format!("{name}.jsonl")), lines(rows))?;
    }
    let read =
        |path: &str| diagnostics(|| items_of(ids(Records::json_lines([dir.path().join(path)])?.source()?)));
    let (rows, warnings) = read("*train-*");
    assert_eq!((rows?, warnings.contains("WARN")), (vec![0, 1, 2, 3], false));
    assert!(read("").1.contains("test-0.jsonl; to take one split"));
    assert_fails(read("val*").0, &["val*: no file matches it"]);
    Ok(())
}

#[test]
fn a_batched_map_filters_and_packs_rows_and_resumes_after_every_step() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("rows.jsonl");
    fs::write(&path, lines(0..100) + "corrupt\n" + &lines(100..200))?;
    // Whole buffers give nothing, and each other row gives two items.
    let twice = |rows: Vec<Numbered>| {
        Ok(rows.iter().filter(|it| it.id % 100 >= 60).flat_map(|it| [it.id; 2]).collect())
    };
    let stream = || Records::json_lines([&path]).map(|records| records.stream(2));
    assert_fails(items_of(stream()?.map_batches(twice)?), &["rows.jsonl, line 101"]);
    let failing = stream()?.map_batches(|_| -> Result<Batch> { anyhow::bail!("bad luck") })?;
    assert_fails(items_of(failing.skip_corrupt()), &["mapping the rows from", "line 1: bad luck"]);

    let loader = stream()?.shuffle_buffer(14).map_batches(twice)?.skip_corrupt().collate(|items, _| items);
    let train = |run: &str, steps| {
        let mut trainer =
            continuing(&dir.path().join(run)).batch_size(9).max_epochs(1).max_steps(steps).build()?;
        trainer.fit(steady(), &loader).map(|fitted| fitted.task.slices().concat())
    };
    let unbroken = train("unbroken", 30)?;
    assert_eq!(sorted(unbroken.clone()), Vec::from_iter((60..100).chain(160..200).flat_map(|id| [id; 2])));
    assert_eq!((1..=30).map(|steps| train("cut", steps)).collect::<Result<Vec<_>, _>>()?.concat(), unbroken);
    Ok(())
}

#[test]
fn a_maps_settings_join_the_fingerprint_of_the_files() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("rows.jsonl");
    let train = |rows, every: usize, steps| {
        fs::write(&path, lines(rows)).unwrap();
        let some = move |rows: Vec<Numbered>| Ok(rows.iter().step_by(every).map(|it| it.id).collect());
        let items = Records::json_lines([&path])?.stream(1).map_batches(some)?;
        let loader = items.fingerprint(format!("one in {every}")).collate(|items, _| items).batch_size(2);
        let mut trainer = continuing(&dir.path().join("run")).max_steps(steps).build()?;
        trainer.fit(steady(), loader).map(|fitted| fitted.task.slices())
    };
    assert_eq!(train(0..20, 2, 1)?, [[0, 2]]);
    assert_fails(train(0..20, 3, 2), &["training data has changed", "one in 2", "one in 3"]);
    assert_fails(train(1..21, 2, 2), &["training data has changed"]);
    assert_eq!(train(0..20, 2, 2)?, [[4, 6]]);
    Ok(())
}
