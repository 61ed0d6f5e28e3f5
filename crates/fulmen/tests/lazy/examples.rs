//! The examples as real processes, in a build that has `xla` and `ipu-sim`.

use crate::process::{Scratch, printed, sentences};

/// Runs one epoch on `xla`, and then three afresh. The longer run must compile nothing more.
fn learn(scratch: &Scratch, line: &str) {
    let [first, all] = [("first", 1), ("all", 3)].map(|(run, epochs)| {
        let mut command =
            scratch.command(&format!("{line} --accelerator xla --run-dir {run} --max-epochs {epochs}"));
        let programs = scratch.path(&format!("{run}-programs"));
        let output = command.env("FULMEN_XLA_DUMP", &programs).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && !stderr.contains("falls back"), "{stderr}");
        programs.read_dir().unwrap().count()
    });
    assert!(first > 0 && all == first, "{first} programs in one epoch, and {all} in three");
}

#[test]
fn classify_learns_with_both_models_and_the_cpu_gives_its_checkpoint_the_same_score() {
    for model in ["mlp", "cnn"] {
        let scratch = Scratch::new();
        learn(
            &scratch,
            &format!("classify --model {model} --batch-size 32 --limit-train-batches 20 --dropout 0.1"),
        );
        assert!(scratch.metric("all", "val_acc") >= 0.85, "{model}: {}", scratch.metric("all", "val_acc"));
        let on_cpu = scratch
            .run(&format!("classify validate --model {model} --run-dir all --resume last --accelerator cpu"));
        assert!((printed(&on_cpu, "val_loss") - scratch.metric("all", "val_loss")).abs() < 1e-4, "{on_cpu}");
    }
}

#[test]
fn transformer_learns_with_both_models() {
    // Guessing among the 256 bytes scores 5.5, and among the 14 words 2.6. Each text is four whole windows,
    // because a batch of another shape would take as long again to compile.
    let words = sentences(23) + "the cat\n";
    for (model, text, most) in [("gpt", &sentences(30)[..512], 3.0), ("fairscale", &words, 1.5)] {
        let scratch = Scratch::new();
        scratch.write("text", text);
        learn(&scratch, &format!("transformer --model {model} --data text --val-data text --batch-size 1"));
        assert!(scratch.metric("all", "val_loss") < most, "{model}: {}", scratch.metric("all", "val_loss"));
    }
}

#[test]
fn classify_in_f16_with_stochastic_rounding_comes_within_a_point_of_f32() {
    let scratch = Scratch::new();
    let accuracy = |run: &str, flags: &str| {
        scratch.run(&format!("classify --accelerator ipu-sim --max-epochs 5 --run-dir {run} {flags}"));
        scratch.metric(run, "val_acc")
    };
    let (wide, half) =
        (accuracy("f32", ""), accuracy("f16", "--precision 16-true --stochastic-rounding true"));
    assert!(wide >= 0.9 && (wide - half).abs() <= 0.01, "{half} in f16, and {wide} in f32");
}
