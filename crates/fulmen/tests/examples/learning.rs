//! Each example learns, and leaves its run folder.

use std::collections::BTreeMap;
use std::fs;

use burn::store::{ModuleStore, SafetensorsStore, bridge};

use crate::process::{Scratch, gzip, idx, printed, sentences, utf16};

#[test]
fn quickstart_reads_digits_in_under_60_lines() {
    assert!(include_str!("../../examples/quickstart.rs").lines().count() < 60);
    assert!(printed(&Scratch::new().run("quickstart"), "validation accuracy:") > 0.85);
}

#[test]
fn classify_alone_reaches_95_percent_and_fills_the_run_folder() {
    let (scratch, run) = (Scratch::new(), "runs/version_0");
    let stdout = scratch.run("classify");
    assert!(scratch.metric(run, "val_acc") >= 0.95, "{stdout}");
    assert_eq!(printed(&stdout, "val_acc") as f32, scratch.metric(run, "val_acc") as f32);

    let summary = scratch.summary(run);
    assert_eq!([&summary["global_step"], &summary["epoch"]], [240, 20]);
    assert_eq!(summary["status"], "completed");
    let metrics = scratch.read(&format!("{run}/metrics.csv"));
    let header: Vec<_> = metrics.lines().next().unwrap().split(',').collect();
    assert_eq!(header[..2], ["step", "epoch"]);
    assert!(["train_loss", "val_loss", "val_acc"].iter().all(|name| header.contains(name)), "{header:?}");
    for file in ["config.toml", "curves.svg", "tensorboard", "checkpoints/best/model.safetensors"] {
        assert!(scratch.path(run).join(file).exists(), "{file}");
    }
}

#[test]
fn classify_learns_a_table_and_predicts_its_labels_in_order() {
    let scratch = Scratch::new();
    let row =
        |row: usize| format!("{};{},5;{}\r\n", ["small", "large"][row % 2], row % 2 * 900 + row, row % 3);
    scratch.write("a.csv", format!("Size;Grams;Day\r\n{}", (0..40).map(row).collect::<String>()));
    scratch.run("classify --data a.csv --label-column size --run-dir a --max-epochs 10");
    let class = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["class"].clone();
    let stdout = scratch.run("classify predict --run-dir a");
    assert_eq!(stdout.lines().map(class).collect::<Vec<_>>(), ["small", "large"].repeat(4));
}

#[test]
fn the_cnn_adapts_to_an_idx_folder_gzipped_or_not() {
    let scratch = Scratch::new();
    // 6×9 images in which the class is the bright pair of rows.
    let labels: Vec<_> = (0..30).map(|item| item % 3).collect();
    let image = |&class: &u8| (0..54).map(move |pixel| if pixel / 18 == class { 255 } else { 0 });
    let images = idx(&[30, 6, 9], &labels.iter().flat_map(image).collect::<Vec<_>>());
    for split in ["train", "t10k"] {
        scratch.write(&format!("raw/{split}-images.idx3-ubyte"), &images);
        scratch.write(&format!("raw/{split}-labels.idx1-ubyte"), idx(&[30], &labels));
        scratch.write(&format!("packed/{split}-images-idx3-ubyte.gz"), gzip(&images));
        scratch.write(&format!("packed/{split}-labels-idx1-ubyte.gz"), gzip(&idx(&[30], &labels)));
    }
    scratch.run("classify --model cnn --data raw --run-dir a --max-epochs 8");
    scratch.run("classify --model cnn --data packed --run-dir b --max-epochs 8");
    assert_eq!(scratch.metric("a", "val_acc"), 1.0);
    assert!(scratch.have_equal_weights("a", "b"));
}

#[test]
fn fairscale_learns_words_and_counts_each_token_once() {
    let scratch = Scratch::new();
    scratch.write("a.txt", sentences(100));
    let stdout = scratch.run("transformer --model fairscale --data a.txt --run-dir a --max-epochs 20");
    // Of 600 tokens the last 60 are held out, and the first is never a target.
    assert_eq!(printed(&stdout, "tokens"), 20.0 * 539.0);
    let (loss, perplexity) = (scratch.metric("a", "val_loss"), scratch.metric("a", "val_perplexity"));
    assert!(perplexity < 2.0 && (perplexity - loss.exp()).abs() < 1e-4, "{stdout}");
    assert!(scratch.run("transformer predict --run-dir a").contains("all day <eos>"));

    // One full window and one short one weigh by their tokens, together or apart.
    let apart =
        printed(&scratch.run("transformer validate --run-dir a --resume last --batch-size 1"), "val_loss");
    assert!((apart - loss).abs() < 1e-5, "{apart} and {loss}");
}

#[test]
fn gpt_learns_bytes() {
    let scratch = Scratch::new();
    scratch.write("a.txt", sentences(30));
    scratch.write("b.txt", sentences(4));
    scratch.run("transformer --data a.txt --val-data b.txt --run-dir a --max-epochs 1 --batch-size 1");
    assert!(scratch.metric("a", "val_perplexity") < 32.0, "a guess among 256 bytes scores 256");
}

#[test]
fn the_transformer_reaches_one_loss_under_sharded_and_pipeline_and_reports_each_device() {
    let scratch = Scratch::new();
    scratch.write("a.txt", sentences(100));
    let fit = |name: &str, flags: &str| {
        let common = "transformer --model fairscale --data a.txt --global-batch-size 6 --max-steps 3";
        (scratch.run(&format!("{common} --run-dir {name} {flags}")), scratch.metric(name, "val_perplexity"))
    };
    let (_, alone) = fit("single", "");
    for (name, flags) in [
        ("sharded", "--strategy sharded --devices 2"),
        ("even", "--strategy pipeline --devices 2"),
        ("given", "--strategy pipeline --devices 2 --pipeline-balance 3,1 --pipeline-recompute except_last"),
        ("both", "--strategy pipeline --devices 4 --pipeline-devices 2 --pipeline-balance time"),
    ] {
        let (stdout, perplexity) = fit(name, flags);
        assert!((perplexity / alone - 1.0).abs() < 1e-3, "{name}: {perplexity} and {alone}");
        assert!(
            printed(&stdout, "words_per_second") > 0.0 && printed(&stdout, "peak_memory_mib/device_1") > 0.0
        );
    }
    assert!(scratch.have_equal_weights("even", "given"));
    scratch.run("transformer validate --run-dir given --strategy pipeline");
    let five = "transformer --model fairscale --data a.txt --strategy pipeline --devices 5";
    scratch.refuses(five, 2, &["5 devices", "has 4", "`encoder.layers.0`"]);
    scratch.refuses("classify --strategy pipeline --devices 2", 2, &["configure_stages"]);
}

#[test]
fn a_text_trains_the_same_as_windows_saves_it() {
    let (scratch, text) = (Scratch::new(), sentences(20));
    scratch.write("clean.txt", &text);
    scratch.write("marked.txt", format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")));
    scratch.write("wide.txt", utf16(text.replace('\n', "\r\n").trim_end()));
    for name in ["clean", "marked", "wide"] {
        scratch
            .run(&format!("transformer --model fairscale --data {name}.txt --run-dir {name} --max-steps 1"));
        assert!(scratch.have_equal_weights("clean", name), "{name}");
    }
}

#[test]
fn the_gan_trains_both_players_and_logs_a_sheet_each_epoch() {
    let scratch = Scratch::new();
    scratch.run("gan --run-dir a --max-epochs 2");
    scratch.run("gan --run-dir b --max-epochs 1");
    let [later, earlier] = ["a", "b"].map(|run| {
        let mut store = SafetensorsStore::from_file(scratch.weights_file(run));
        let tensors = store.get_all_tensors().unwrap().iter();
        tensors
            .map(|(name, tensor)| (name.clone(), bridge::to_data(tensor).unwrap()))
            .collect::<BTreeMap<_, _>>()
    });
    assert_eq!(later.len(), 2 * 7);
    later.iter().for_each(|(name, values)| assert!(*values != earlier[name], "{name} did not move"));
    assert!(scratch.metric("a", "discriminator_loss") > 0.0 && scratch.metric("a", "generator_loss") > 0.0);

    let files = fs::read_dir(scratch.path("a/tensorboard")).unwrap();
    let events: Vec<_> = files.flat_map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    let header = [&b"IHDR"[..], &80_u32.to_be_bytes(), &48_u32.to_be_bytes()].concat();
    assert_eq!(events.windows(header.len()).filter(|bytes| *bytes == header).count(), 2);
}

#[test]
fn classify_in_16_bits_ends_within_a_point_of_f32() {
    let scratch = Scratch::new();
    let accuracy = |flags: &str| printed(&scratch.run(&format!("classify {flags}")), "val_acc");
    let full = accuracy("");
    for flags in
        ["--precision 16-mixed", "--precision bf16-mixed", "--precision bf16-true --stochastic-rounding"]
    {
        let half = accuracy(flags);
        assert!((half - full).abs() <= 0.01, "{flags}: {half} against {full}");
    }
}
