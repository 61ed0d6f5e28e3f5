//! How many kernels a step launches. The count is the process's, so each test runs in one of its own.

use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use fulmen::TrainerBuilder;
use fulmen::kernels::{Sequences, Tuned};
use fulmen::prelude::*;
use fulmen_cubecl::Profile;
use tempfile::tempdir;

use crate::devices::updates::many_tensors;
use crate::support::process::{part, run_part};
use crate::support::{Script, numbers, quiet};
use crate::trainer;
use crate::unfused::Unfused;

/// Notes the kernels of the last step, or of its update alone.
#[derive(Default)]
struct Counter {
    counts_the_passes: bool,
    profile: Option<Profile>,
    launches: Vec<(String, usize)>,
}

impl Counter {
    fn start(&mut self, ctx: &Context) -> Result<()> {
        ctx.device().sync()?;
        self.profile = Some(Profile::start(false));
        Ok(())
    }
}

impl Callback for Counter {
    fn on_train_batch_start(&mut self, ctx: &mut Context) -> Result<()> {
        if self.counts_the_passes { self.start(ctx) } else { Ok(()) }
    }

    /// In f16 the check for an overflow has just run all that burn held back.
    fn on_before_optimizer_step(&mut self, ctx: &mut Context, _: &mut fulmen::Tensors) -> Result<()> {
        if self.counts_the_passes { Ok(()) } else { self.start(ctx) }
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &fulmen::StepReport) -> Result<()> {
        ctx.device().sync()?;
        let kernels = self.profile.take().unwrap().finish().into_iter();
        self.launches = kernels.map(|kernel| (kernel.name, kernel.launches)).collect();
        Ok(())
    }
}

fn launches<M: Module + 'static>(builder: TrainerBuilder, task: Script<M>, counts_the_passes: bool) -> usize {
    let builder =
        builder.callback(Counter { counts_the_passes, ..Counter::default() }).gradient_clip_val(1.0);
    let mut trainer = builder.max_steps(4).build().unwrap();
    trainer.fit(task.optimized(|| Optimization::adamw(1e-3)), numbers(8)).unwrap();
    let launches = &trainer.callback::<Counter>().unwrap().launches;
    eprintln!("{launches:#?}");
    launches.iter().map(|(_, count)| count).sum()
}

fn alone(test: fn()) {
    match part() {
        Some(_) => test(),
        None => run_part("count", tempdir().unwrap().path()).assert_success(),
    }
}

#[test]
fn an_update_takes_as_many_for_300_tensors_as_for_3() {
    alone(|| {
        let [few, many] = [3, 300].map(|count| {
            launches(trainer().precision(fulmen::options::Precision::Mixed16), many_tensors(count), false)
        });
        assert!(few == many && (1..16).contains(&few), "{few} and {many}");
    });
}

#[test]
fn a_transformers_step_takes_at_most_half_of_what_burn_alone_launches() {
    alone(|| {
        let config = TransformerEncoderConfig::new(16, 32, 2, 2).with_norm_first(true).with_dropout(0.0);
        let task = Script::new(
            move |device| config.init(device),
            |encoder: &TransformerEncoder, _, step| {
                let x = Tensor::ones([2, 8, 16], step.device());
                Ok(encoder.tuned(Sequences::new(x).causal()).mean().into())
            },
        );
        let [fused, unfused] = [trainer(), quiet().custom_accelerator(Unfused)]
            .map(|builder| launches(builder, task.clone(), true));
        assert!(0 < fused && 2 * fused <= unfused, "{fused} and {unfused}");
    });
}
