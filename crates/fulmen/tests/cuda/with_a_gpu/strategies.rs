//! PyTorch's recorded trajectories under each strategy, with one GPU as all of its devices.

use fulmen::accelerators::Cuda;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat};

use crate::replay::replay_first;

struct FirstGpuTwice;

impl Accelerator for FirstGpuTwice {
    fn name(&self) -> &str {
        "twice"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(2)
    }

    fn open(&self, mut seat: Seat) -> Result<Box<dyn Processor>> {
        seat.index = 0;
        Cuda::default().open(seat)
    }
}

macro_rules! strategies {
    ($($test:ident: $strategy:literal;)*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $test() -> Result<()> {
            replay_first(1, |builder, global| {
                let builder = builder.accelerator("twice").custom_accelerator(FirstGpuTwice);
                builder.strategy($strategy).devices(2).global_batch_size(global)
            })
        }
    )*};
}

strategies! {
    dp_matches_pytorch: "dp";
    ddp_matches_pytorch: "ddp";
    sharded_matches_pytorch: "sharded";
    fsdp_matches_pytorch: "fsdp";
    pipeline_matches_pytorch: "pipeline";
}
