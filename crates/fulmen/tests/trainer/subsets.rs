//! Subsets, splits and folds of a source, and the fingerprints that tell sources apart.

use fulmen::prelude::*;

use crate::resume::continuing;
use crate::support::*;

fn hundred() -> Source<usize> {
    Source::from_fn(100, Ok)
}

/// A source's items, in its order.
pub(crate) fn items_of(source: Source<usize>) -> Result<Vec<usize>, fulmen::Error> {
    let loader = source.collate(|items, _| items).batch_size(64);
    Ok(quiet().max_epochs(1).build()?.fit(steady(), loader)?.task.slices().concat())
}

#[test]
fn subsets_nest_and_keep_earlier_transforms() -> Result<()> {
    let doubled = hundred().transform(|item, _| Ok(2 * item));
    assert_eq!(items_of(doubled.subset([9, 3, 3, 50])?.subset(1..4)?)?, [6, 6, 100]);
    Ok(())
}

#[test]
fn a_split_deals_each_item_once_by_its_seed() -> Result<()> {
    let parts = |seed| {
        hundred().split([0.7, 0.2, 0.1], seed)?.into_iter().map(items_of).collect::<Result<Vec<_>, _>>()
    };
    let first = parts(1)?;
    assert_eq!(Vec::from_iter(first.iter().map(Vec::len)), [70, 20, 10]);
    let mut all = first.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..100) && first[0][69] > 69 && first != parts(2)?);
    // Recorded, since a later release must hold out the same items.
    assert_eq!(first[2], [2, 6, 18, 50, 52, 54, 57, 75, 78, 97]);
    Ok(())
}

#[test]
fn folds_hold_out_each_item_once() -> Result<()> {
    let mut held_out = Vec::new();
    for (train, val) in hundred().folds(3, 0)? {
        let (train, val) = (items_of(train)?, items_of(val)?);
        assert!(train.len() + val.len() == 100 && val.iter().all(|item| !train.contains(item)));
        assert!((33..=34).contains(&val.len()));
        held_out.extend(val);
    }
    assert!(!held_out.is_sorted());
    held_out.sort_unstable();
    assert!(held_out.into_iter().eq(0..100));
    Ok(())
}

#[test]
fn impossible_parts_are_refused() {
    assert_refused(hundred().subset(0..usize::MAX), &["item 100 of 100"]);
    assert_refused(hundred().split([80.0, 20.0], 0), &["[80.0, 20.0]", "add up to 1"]);
    assert_refused(hundred().split([f64::NAN, 1.0], 0), &["NaN"]);
    assert_refused(hundred().split([0.999, 0.001], 0), &["0.001 of 100 items is none"]);
    assert_refused(hundred().folds(101, 0), &["101 folds", "2 to the 100"]);
    assert_refused(Source::stream(Shards(vec![3])).folds(2, 0), &["stream"]);
}

#[test]
fn a_run_does_not_resume_on_another_split_or_fingerprint() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let fit = |source: Source<usize>, steps| {
        continuing(dir.path()).max_steps(steps).build()?.fit(steady(), source.collate(|items, _| items))
    };
    let half =
        |version: &str, seed| hundred().fingerprint(version).split([0.5, 0.5], seed).map(|[half, _]| half);
    fit(half("v1", 0)?, 2)?;
    assert_fails(fit(half("v1", 1)?, 4), &["training data has changed"]);
    assert_fails(fit(half("v2", 0)?, 4), &["from v1, subset", "to v2, subset"]);
    assert_eq!(fit(half("v1", 0)?, 4)?.task.slices().len(), 2);
    Ok(())
}
