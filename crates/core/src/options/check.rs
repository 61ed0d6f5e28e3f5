//! Refuses options that are out of range or contradict each other.

use super::{Batches, Options, Resume, ValInterval};
use crate::bucket::Address;
use crate::error::{Result, refuse};
use crate::fs::is_address;
use crate::{Bound, Span};

/// Far beyond any real job, and small enough that products of sizes cannot overflow.
pub(crate) const MOST_ITEMS: u64 = 1 << 24;
pub(crate) const MOST_PARTS: u64 = 1 << 16;

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        self.check_ranges()?;
        self.check_limits()?;
        self.check_parts()?;
        if self.run_dir.as_ref().is_some_and(|dir| dir.as_os_str().is_empty()) {
            refuse!("run_dir is empty; name a folder, or leave it out");
        }
        if matches!(&self.resume, Some(Resume::From(path)) if path.as_os_str().is_empty()) {
            refuse!("resume is empty; give `auto`, `last`, `best` or a checkpoint's folder, or leave it out");
        }
        self.check_addresses()?;
        if self.checkpoint_every_n_steps.is_some() && !self.enable_checkpointing {
            refuse!("checkpoint_every_n_steps is set, but enable_checkpointing = false; drop one of them");
        }
        if self.sync_batchnorm && self.auto_micro_batches {
            refuse!(
                "auto_micro_batches would change the statistics that sync_batchnorm takes; drop one of them"
            );
        }
        Ok(())
    }

    fn check_addresses(&self) -> Result<()> {
        if is_address(&self.default_root_dir) {
            refuse!(
                "default_root_dir is an address, and runs are numbered only in a folder; give it as run_dir"
            );
        }
        let resume =
            self.resume.iter().filter_map(|it| if let Resume::From(path) = it { Some(path) } else { None });
        self.run_dir.iter().chain(resume).try_for_each(|path| Address::parse(path).map(drop))
    }

    fn check_ranges(&self) -> Result<()> {
        for (name, value, most) in [
            ("num_nodes", Some(self.num_nodes as u64), MOST_PARTS),
            ("min_ranks", self.min_ranks.map(|ranks| ranks as u64), u64::MAX),
            ("batch_size", self.batch_size.map(|size| size as u64), MOST_ITEMS),
            ("global_batch_size", self.global_batch_size.map(|size| size as u64), MOST_ITEMS),
            ("accumulate_grad_batches", Some(self.accumulate_grad_batches as u64), MOST_PARTS),
            ("pipeline_devices", self.pipeline_devices.map(|devices| devices as u64), MOST_PARTS),
            ("pipeline_chunks", self.pipeline_chunks.map(|chunks| chunks as u64), MOST_PARTS),
            ("check_val_every_n_epoch", Some(self.check_val_every_n_epoch), u64::MAX),
            ("log_every_n_steps", Some(self.log_every_n_steps), u64::MAX),
            ("checkpoint_every_n_steps", self.checkpoint_every_n_steps, u64::MAX),
        ] {
            match value {
                Some(0) => refuse!("{name} = 0 is out of range; give at least 1"),
                Some(value) if value > most => {
                    refuse!("{name} = {value} is out of range; give at most {most}")
                }
                _ => {}
            }
        }
        if i64::try_from(self.seed).is_err() {
            refuse!("seed = {} does not fit in a configuration file; give at most {}", self.seed, i64::MAX);
        }
        if let Some(size) = self.bucket_cap_mb.filter(|size| !(size.is_finite() && *size >= 0.0)) {
            refuse!("bucket_cap_mb = {size} is out of range; give 0 or more, or leave it out");
        }
        if let Some(limit) = self.gradient_clip_val.filter(|limit| !(limit.is_finite() && *limit > 0.0)) {
            refuse!("gradient_clip_val = {limit} is out of range; give a number above 0, or leave it out");
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        for (unit, least, most) in
            [("epochs", self.min_epochs, self.epoch_limit()), ("steps", self.min_steps, self.step_limit())]
        {
            if Bound::Finite(least) > most {
                refuse!(
                    "min_{unit} = {least} is above max_{unit} = {most}; lower the one or raise the other"
                );
            }
        }
        if let Some(span) = self.max_time.as_ref().filter(|span| !matches!(span, Span::Time(_))) {
            refuse!("max_time = `{span}` is not a time; write `30min` or `00:12:00:00`, or use stop_after");
        }
        let is_no_time = |span: &&Span| span.is_zero() || !matches!(span, Span::Time(_));
        if let Some(span) = self.collective_timeout.as_ref().filter(is_no_time) {
            refuse!("collective_timeout = `{span}` is not a time above 0; write `90s` or `30min`");
        }
        Ok(())
    }

    fn check_parts(&self) -> Result<()> {
        let interval = match &self.val_check_interval {
            Some(ValInterval::InEpoch(part)) => Some(*part),
            Some(ValInterval::Every(span)) if span.is_zero() => Some(Batches::Count(0)),
            Some(ValInterval::Every(span)) if self.check_val_every_n_epoch != 1 => refuse!(
                "val_check_interval = `{span}` counts across epochs, which contradicts \
                 check_val_every_n_epoch = {}; drop one of them",
                self.check_val_every_n_epoch
            ),
            _ => None,
        };
        for (name, part, may_be_zero) in [
            ("limit_train_batches", self.limit_train_batches, false),
            ("limit_val_batches", self.limit_val_batches, true),
            ("limit_test_batches", self.limit_test_batches, true),
            ("limit_predict_batches", self.limit_predict_batches, true),
            ("overfit_batches", self.overfit_batches, false),
            ("val_check_interval", interval, false),
        ] {
            match part {
                Some(Batches::Fraction(fraction)) if !(0.0..=1.0).contains(&fraction) => refuse!(
                    "{name} = {fraction:?} is out of range; give a fraction up to 1.0, or a whole number of batches"
                ),
                Some(part) if part.is_zero() && !may_be_zero => {
                    refuse!("{name} = {part} leaves no batches; give more than 0, or leave it out")
                }
                _ => {}
            }
        }
        if self.overfit_batches.is_some() && self.limit_train_batches.or(self.limit_val_batches).is_some() {
            refuse!(
                "overfit_batches already sets limit_train_batches and limit_val_batches; drop one of them"
            );
        }
        Ok(())
    }
}
