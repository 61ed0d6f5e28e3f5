//! Which items reach which step.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use fulmen::data::{Bucketed, Order, Weighted};
use fulmen::prelude::*;
use fulmen::rand::RngExt;
use fulmen::{HostRng, TrainerBuilder};
use proptest::prelude::{ProptestConfig, any, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use crate::support::*;

fn slices(builder: TrainerBuilder, loader: DataLoader<Batch>) -> Vec<Batch> {
    builder.build().unwrap().fit(steady(), loader).unwrap().task.slices()
}

fn sorted(mut items: Batch) -> Batch {
    items.sort();
    items
}

#[test]
fn workers_change_neither_sizes_nor_order_and_each_epoch_has_a_new_order() {
    let loader = numbers(10).batch_size(4).shuffle();
    let sizes = |slices: &[Batch]| slices.iter().map(Vec::len).collect::<Vec<_>>();
    let plain = slices(quiet().max_epochs(2), loader.clone());
    assert_eq!(sizes(&plain), [4, 4, 2, 4, 4, 2]);
    assert_ne!(plain[..3], plain[3..]);
    assert_ne!(plain, slices(quiet().max_epochs(2).seed(1), loader.clone()));
    for workers in [0, 1, 4] {
        let loader = loader.clone().num_workers(workers);
        assert_eq!(slices(quiet().max_epochs(2), loader.clone()), plain);
        assert_eq!(sizes(&slices(quiet().max_epochs(1), loader.drop_last(true))), [4, 4]);
    }
}

#[test]
fn the_order_for_a_seed_never_changes() {
    // Stored checkpoints hold a position in this order.
    assert_eq!(slices(quiet().max_epochs(1), numbers(8).batch_size(8).shuffle()), [[3, 2, 4, 0, 7, 1, 6, 5]]);
}

#[test]
fn only_workers_collate_the_next_batch_during_a_step() -> Result<()> {
    for (workers, expected) in [(0, vec![0]), (1, vec![0, 1])] {
        let (sender, collated) = std::sync::mpsc::channel();
        let loader = Source::items(vec![0, 1]).collate(move |items: Batch, _| {
            let _ = sender.send(items[0]);
            items
        });
        let collated = Mutex::new(collated);
        let task = script(move |pair, batch, _| {
            if batch == [0] {
                let collated = collated.lock().unwrap();
                let awaited =
                    expected.iter().flat_map(|_| collated.recv_timeout(std::time::Duration::from_secs(60)));
                assert_eq!(Vec::from_iter(awaited.chain(collated.try_iter())), expected);
            }
            Ok(pair.slope(1.0).into())
        });
        assert_eq!(
            quiet().max_epochs(1).build()?.fit(task, loader.num_workers(workers))?.task.slices(),
            [[0], [1]]
        );
    }
    Ok(())
}

#[test]
fn workers_persist_across_epochs() {
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let noted = threads.clone();
    let loader = Source::items(vec![0; 8]).collate(move |items, _| {
        noted.lock().unwrap().insert(std::thread::current().id());
        items
    });
    slices(quiet().max_epochs(20), loader.num_workers(2));
    let threads = threads.lock().unwrap();
    assert!(threads.len() <= 2 && !threads.contains(&std::thread::current().id()), "{threads:?}");
}

#[test]
fn a_transform_draws_by_epoch_and_position_however_the_batch_is_cut() {
    let draws = |builder: TrainerBuilder, workers| {
        let source = Source::items(vec![(); 6]).transform(|(), rng| Ok(rng.random_range(0..1_000_000)));
        slices(builder.max_epochs(2), source.collate(|items, _| items).num_workers(workers)).concat()
    };
    let whole = draws(quiet().batch_size(6), 0);
    assert_eq!(whole.iter().collect::<HashSet<_>>().len(), 12);
    assert_eq!(draws(quiet().batch_size(2).accumulate_grad_batches(2), 3), whole);
}

#[test]
fn a_burn_dataset_and_batcher_make_a_loader() {
    struct Doubling;

    impl Batcher<usize, Batch> for Doubling {
        fn batch(&self, items: Vec<usize>, _: &Device) -> Batch {
            items.iter().map(|item| 2 * item).collect()
        }
    }

    let loader = DataLoader::new(InMemDataset::new(vec![1, 2, 3]), Doubling).batch_size(2);
    assert_eq!(slices(quiet().max_epochs(1), loader), [vec![2, 4], vec![6]]);
}

#[test]
fn a_weighted_order_draws_in_proportion() {
    let loader = numbers(4).batch_size(4000).order(Weighted::new(vec![0.0, 3.0, 1.0, 0.0]).draws(4000));
    let drawn = slices(quiet().max_epochs(1), loader).concat();
    let counts = [0, 1, 2, 3].map(|item| drawn.iter().filter(|&&other| other == item).count());
    assert!(matches!(counts, [0, 2900..=3100, 900..=1100, 0]), "{counts:?}");
}

#[test]
fn a_bucketed_order_keeps_like_lengths_together() {
    let loader = numbers(14).batch_size(4).order(Bucketed::new((0..14).rev().collect(), 4));
    let mut batches: Vec<_> = slices(quiet().max_epochs(1), loader).into_iter().map(sorted).collect();
    batches.sort();
    assert_eq!(batches, [vec![0, 1], vec![2, 3, 4, 5], vec![6, 7, 8, 9], vec![10, 11, 12, 13]]);
}

#[test]
fn a_faulty_order_is_an_error() -> Result<()> {
    struct Wild;

    impl Order for Wild {
        fn indices(&self, items: usize, _: u64, _: &mut HostRng) -> Result<Vec<usize>> {
            Ok((1..=items).collect())
        }
    }

    assert_fails(quiet().build()?.fit(steady(), numbers(3).order(Wild)), &["index 3", "3 items"]);
    assert_fails(
        quiet().build()?.fit(steady(), numbers(3).order(Weighted::new(vec![1.0]))),
        &["1 weights", "3 items"],
    );
    Ok(())
}

#[test]
fn a_stream_interleaves_its_partitions_and_can_drop_a_short_batch() {
    let loader = shards(&[5, 2]).batch_size(4);
    for workers in [0, 2] {
        let loader = loader.clone().num_workers(workers);
        assert_eq!(
            slices(quiet().max_epochs(1), loader.clone()),
            [vec![0, 100, 1, 101], vec![2, 3], vec![4]]
        );
        assert_eq!(slices(quiet().max_epochs(1), loader.drop_last(true)), [vec![0, 100, 1, 101], vec![2, 3]]);
    }
}

#[test]
fn each_validation_loader_reports_under_its_own_name() -> Result<()> {
    let task = steady().validated(|_, batch, step| {
        step.log("item", batch[0] as f64);
        step.log("name_length", step.loader().len() as f64);
        Ok(())
    });
    let data = Data::new().train(numbers(1)).val(numbers(3).named("near")).val(numbers(5));
    let metrics = quiet().max_epochs(1).build()?.fit(task, data)?.metrics;
    let expected = [("item/1", 2.0), ("item/near", 1.0), ("name_length/1", 1.0), ("name_length/near", 4.0)];
    assert_eq!(metrics.iter().collect::<Vec<_>>(), expected);
    Ok(())
}

/// Each step's items, whatever micro-batches they came in.
pub(crate) fn by_step(seen: Vec<(u64, Batch)>) -> Vec<Batch> {
    let mut steps = BTreeMap::<_, Batch>::new();
    seen.into_iter().for_each(|(step, slice)| steps.entry(step).or_default().extend(slice));
    steps.into_values().map(sorted).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn slices_cover_each_item_once_in_the_same_global_batches(
        lengths in proptest::collection::vec(1..15_usize, 1..4),
        is_stream in any::<bool>(),
        global in 1..12_usize,
        batch_size in 1..6_usize,
        devices in 1..4_usize,
        workers in 0..3_usize,
    ) {
        let (loader, items): (_, Batch) = if is_stream {
            (shards(&lengths), lengths.iter().enumerate().flat_map(|(k, &len)| 100 * k..100 * k + len).collect())
        } else {
            (numbers(lengths.iter().sum()).shuffle(), (0..lengths.iter().sum()).collect())
        };
        let run = |builder: TrainerBuilder, loader| {
            builder.max_epochs(1).global_batch_size(global).build().unwrap().fit(steady(), loader).unwrap()
        };
        let whole = run(quiet(), loader.clone());
        let cut = run(quiet().strategy("dp").devices(devices), loader.batch_size(batch_size).num_workers(workers));

        prop_assert_eq!(sorted(cut.task.slices().concat()), items.clone());
        prop_assert_eq!(cut.progress.items(), items.len() as u64);
        prop_assert!(cut.task.slices().iter().all(|slice| (1..=batch_size.div_ceil(devices)).contains(&slice.len())));
        prop_assert_eq!(by_step(cut.task.seen()), by_step(whole.task.seen()));
    }
}

#[test]
fn a_stream_of_many_partitions_ends_with_its_last_item() {
    let fitted = quiet().max_epochs(1).build().unwrap().fit(steady(), shards(&[2; 8]).batch_size(2)).unwrap();
    assert_eq!((fitted.progress.global_step(), fitted.progress.items()), (8, 16));
    assert_refused(quiet().build().unwrap().fit(steady(), shards(&[0; 8])), &["no batch"]);
}

#[test]
fn with_a_global_batch_a_validation_limit_does_not_depend_on_the_batch_size() -> Result<()> {
    let task = steady().validated(|_, batch, step| {
        step.log("mean", batch.iter().sum::<usize>() as f64 / batch.len() as f64);
        Ok(())
    });
    for size in [1, 3, 4] {
        let builder = quiet().max_epochs(1).global_batch_size(4).batch_size(size).limit_val_batches(2);
        assert_eq!(builder.build()?.fit(task.clone(), (numbers(4), numbers(20)))?.metrics["mean"], 3.5);
    }
    Ok(())
}
