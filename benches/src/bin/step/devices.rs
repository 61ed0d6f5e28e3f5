//! What depends on the accelerators that the program was built with.

use fulmen::TrainerBuilder;
use fulmen::prelude::*;
use fulmen_fused::KernelTime;

use crate::Arguments;

/// Ends a profile.
pub(crate) type Profile = Box<dyn FnOnce() -> Result<Vec<KernelTime>> + Send>;

pub(crate) fn start_profile(ctx: &Context) -> Result<Profile> {
    match ctx.options().accelerator.as_str() {
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        "cuda" | "wgpu" | "unfused" => {
            let profile = fulmen_cubecl::Profile::start(true);
            Ok(Box::new(|| Ok(profile.finish())))
        }
        #[cfg(feature = "tpu")]
        "xla" => fulmen_xla::Profile::start().map(|profile| Box::new(|| profile.finish()) as _),
        other => anyhow::bail!("`{other}` has no profile by kernel"),
    }
}

/// Without its feature, a flag gets the error that names that.
pub(crate) fn choose(arguments: Arguments, trainer: TrainerBuilder) -> TrainerBuilder {
    match arguments {
        #[cfg(feature = "wgpu")]
        Arguments { unfused: true, .. } => trainer.custom_accelerator(crate::unfused::Unfused),
        #[cfg(not(feature = "wgpu"))]
        Arguments { unfused: true, .. } => trainer.accelerator("wgpu"),
        #[cfg(feature = "tpu")]
        Arguments { idle_device: true, .. } => trainer.custom_accelerator(crate::idle::Idle),
        #[cfg(not(feature = "tpu"))]
        Arguments { idle_device: true, .. } => trainer.accelerator("xla"),
        _ => trainer,
    }
}
