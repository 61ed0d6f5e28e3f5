//! The file readers on damaged files. `cargo xtask fuzz` runs these for minutes.

use std::fs;
use std::io::Read;
use std::path::Path;

use flate2::Compression;
use flate2::read::GzEncoder;
use fulmen::checkpoint::Checkpoint;
use fulmen::files::{Csv, Idx};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use crate::support::number_in;

/// What parsers trip over, between bars.
const TOKENS: &[u8] = b"0|-1|1e999|18446744073709551616|NaN|null|true|\"|\\|\\ud800|{|}|[|]|:|,|;|\t|\r|\n|../|/|\
    \0|\xff\xff\xff\xff|\x7f\xff\xff\xff|\0\0\0\0|\xef\xbb\xbf|\xff\xfe|\x1f\x8b|optimizer-0.safetensors|label";

/// Where, how many bytes go, and what comes in their place.
type Splice = (Index, usize, Vec<u8>);

fn splices() -> impl Strategy<Value = Vec<Splice>> {
    let tokens = select(Vec::from_iter(TOKENS.split(|&byte| byte == b'|').map(<[u8]>::to_vec)));
    let insertion = prop_oneof![tokens, prop::collection::vec(any::<u8>(), 0..3)];
    let removal = prop_oneof![6 => 0..3_usize, 2 => 0..40_usize, 1 => Just(usize::MAX)];
    prop::collection::vec((any::<Index>(), removal, insertion), 0..4)
}

fn damaged(mut bytes: Vec<u8>, splices: Vec<Splice>) -> Vec<u8> {
    for (place, removed, inserted) in splices {
        let start = place.index(bytes.len() + 1);
        bytes.splice(start..start.saturating_add(removed).min(bytes.len()), inserted);
    }
    bytes
}

/// The file damaged, and perhaps gzipped and damaged again.
fn perhaps_gzipped(whole: &'static [u8]) -> impl Strategy<Value = Vec<u8>> {
    (splices(), prop::option::weighted(0.3, splices())).prop_map(|(inner, outer)| {
        let (plain, mut zipped) = (damaged(whole.to_vec(), inner), Vec::new());
        let Some(outer) = outer else { return plain };
        GzEncoder::new(&plain[..], Compression::fast()).read_to_end(&mut zipped).unwrap();
        damaged(zipped, outer)
    })
}

/// `read` says whether it accepted a file, which it must do for some and not for all.
fn fuzz(files: impl Strategy<Value = Vec<u8>>, read: impl Fn(&[u8]) -> bool) {
    let config = ProptestConfig {
        cases: number_in("FULMEN_FUZZ_CASES", 300) as u32,
        rng_seed: RngSeed::Fixed(number_in("FULMEN_FUZZ_SEED", 0)),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let verdicts = std::cell::RefCell::new([false; 2]);
    let note = |file: Vec<u8>| {
        let is_accepted = read(&file);
        verdicts.borrow_mut()[usize::from(is_accepted)] = true;
        Ok(())
    };
    TestRunner::new(config).run(&files, note).unwrap();
    assert_eq!(verdicts.take(), [true; 2]);
}

fn is_accepted<T>(outcome: Result<T, fulmen::Error>, name: &str, check: impl FnOnce(T)) -> bool {
    outcome.map(check).inspect_err(|refusal| assert!(refusal.to_string().contains(name), "{refusal}")).is_ok()
}

#[test]
fn a_damaged_manifest_is_refused_or_harmless() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/trainer/fixtures/checkpoint-v1");
    let dir = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
    }
    let manifest = dir.path().join("manifest.json");
    let whole = fs::read(&manifest).unwrap();
    fuzz(splices().prop_map(move |splices| damaged(whole.clone(), splices)), |file| {
        fs::write(&manifest, file).unwrap();
        is_accepted(Checkpoint::open(dir.path()), dir.path().to_str().unwrap(), |checkpoint| {
            assert_eq!(checkpoint.progress().global_step(), 6);
            assert_eq!(checkpoint.into_weights().unwrap().len(), 7);
        })
    });
}

#[test]
fn a_damaged_idx_file_is_refused_or_whole() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("images.idx");
    fuzz(perhaps_gzipped(b"\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x03abcdef"), |file| {
        fs::write(&path, file).unwrap();
        is_accepted(Idx::read(&path), "images.idx", |array| {
            assert!(!array.values().is_empty());
            assert_eq!(array.shape().iter().product::<usize>(), array.values().len());
        })
    });
}

#[test]
fn a_damaged_table_is_refused_or_whole() {
    fuzz(perhaps_gzipped(b"id,kg,\"cm\",label\n1,9.5,40,dog\n2,4,25,cat\n3,-1e2,7,\"dog\"\n"), |file| {
        is_accepted(Csv::from_bytes("pets", file).and_then(|file| file.classification()), "pets", |table| {
            for (features, class) in table.rows() {
                assert!(features.len() == table.width() && features.iter().all(|value| value.is_finite()));
                assert!(class < table.classes().len());
            }
        })
    });
}

#[test]
fn a_damaged_table_is_refused_or_whole_under_explicit_settings() {
    fuzz(perhaps_gzipped(b"Pets\nkg  cm  age\n9.5 40  3\n?   25  \"1\"\n4\t7   2\n"), |file| {
        let file = Csv::from_bytes("pets", file).map(|file| file.skip_rows(1).header(true).delimiter(' '));
        is_accepted(
            file.and_then(|file| file.missing_value("?").drop_missing(true).regression()),
            "pets",
            |table| {
                for (features, age) in table.rows() {
                    assert!(
                        features.len() == table.width() && features.iter().all(|value| value.is_finite())
                    );
                    assert!(age.is_finite());
                }
            },
        )
    });
}

#[test]
fn a_damaged_file_of_texts_is_refused_or_whole() {
    fuzz(perhaps_gzipped(b"id,text,label\n1,\"a \"\"b\"\",\nc\",01\n2,d\xc3\xa9,yes\n3,e,1.0\n"), |file| {
        is_accepted(Csv::from_bytes("mail", file).and_then(|file| file.texts(None)), "mail", |texts| {
            assert!(texts.rows().all(|(text, class)| !text.is_empty() && class < texts.classes().len()));
        })
    });
}
