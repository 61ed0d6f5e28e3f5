//! Data that the examples cannot use ends in one message, status 1 and no run folder.

mod remedies;

use crate::process::{Scratch, idx};

#[test]
fn a_bad_table_is_named_with_its_cause() {
    let scratch = Scratch::new();
    scratch.refuses("classify --data a.csv", 1, &["a.csv: cannot open it"]);
    for (text, cause) in
        [("", "it is empty"), ("1,2,a\n3,b\n", "line 2 has 2 cells"), ("1,a\n2,b\n", "5 rows")]
    {
        scratch.write("a.csv", text);
        scratch.refuses("classify --data a.csv", 1, &["a.csv", cause]);
    }
    scratch.write("a.csv", "1,2,a\n3,4,b\n".repeat(5));
    scratch.refuses("classify --data a.csv --model cnn", 2, &["1×2", "use `mlp`"]);
    assert!(!scratch.path("runs").exists());
}

#[test]
fn an_idx_folder_must_hold_four_files_that_agree() {
    let scratch = Scratch::new();
    scratch.write("a/train-images-idx3-ubyte", idx(&[2, 2, 2], &[0; 8]));
    scratch.refuses("classify --data a", 1, &["a has no train-labels-idx1-ubyte"]);
    scratch.write("a/train-labels-idx1-ubyte", idx(&[3], &[0, 1, 0]));
    scratch.refuses("classify --data a", 1, &["[2, 2, 2]", "train-labels-idx1-ubyte has [3]"]);
    scratch.write("a/train-labels-idx1-ubyte", idx(&[2], &[0, 1]));
    scratch.write("a/t10k-images-idx3-ubyte", idx(&[1, 3, 3], &[0; 9]));
    scratch.write("a/t10k-labels-idx1-ubyte", idx(&[1], &[0]));
    scratch.refuses("classify --data a", 1, &["[2, 2] pixels", "[3, 3]"]);
}

#[test]
fn a_bad_text_is_named_with_its_cause() {
    let scratch = Scratch::new();
    for (text, cause) in [("\n \n", "it is empty"), ("short", "too few"), ("\0\0\0\0", "not UTF-8")] {
        scratch.write("a.txt", text);
        scratch.refuses("transformer --data a.txt", 1, &["a.txt", cause]);
    }
    scratch.refuses("transformer --data .", 1, &["it is a folder"]);
}

#[test]
fn a_no_break_space_in_a_configuration_file_is_shown() {
    let scratch = Scratch::new();
    scratch.write("a.toml", "seed =\u{a0}3\n");
    scratch.refuses("classify --config a.toml", 2, &["line 1: `seed =<no-break space>3`"]);
}
