use fulmen_callbacks::{ModelSummary, StagedUnfreezing};

use crate::harness::*;

fn summary(summary: ModelSummary) -> String {
    let mut trainer =
        bare(1).callback(summary).callback(StagedUnfreezing::new([(5, "blocks.0")])).build().unwrap();
    trainer.fit(Regress, items(2).batch_size(2)).unwrap();
    trainer.callback::<ModelSummary>().unwrap().text().unwrap().to_owned()
}

const TOTALS: &str = "Net: 1,401 parameters (1,321 trainable, 80 frozen), 5.84 kB";

#[test]
fn it_counts_parameters_and_sizes_with_buffers_in_the_size_alone() {
    let table = "\
Module  Type       State          Parameters     Size
------  ---------  -------------  ----------  -------
blocks  Vec        partly frozen       1,310  5.24 kB
norm    BatchNorm  trainable              60    480 B
head    Linear     trainable              31    124 B";
    assert_eq!(summary(ModelSummary::new()), format!("{table}\n{TOTALS}"));
}

#[test]
fn the_depth_decides_which_modules_have_rows() {
    assert_eq!(summary(ModelSummary::new().max_depth(0)), TOTALS);
    let deep = summary(ModelSummary::new().max_depth(2));
    let rows: Vec<Vec<_>> =
        deep.lines().skip(3).take(2).map(|row| row.split_whitespace().take(4).collect()).collect();
    assert_eq!(rows, [["blocks.0", "Linear", "frozen", "80"], ["blocks.1", "Linear", "trainable", "1,230"]]);
}
