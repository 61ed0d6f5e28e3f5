//! Randomness is derived from the run's seed and a position, and never stored.
//!
//! Checkpoints rely on these functions giving the same values in every release.

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::tensor::Device;
use rand::{Rng, SeedableRng};

/// The generator that Fulmen hands to steps, transforms and orders. Use it through [`rand`]'s traits.
pub type HostRng = rand_chacha::ChaCha8Rng;

/// What a seed is for. Two purposes never share a sequence.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Initialization = 1,
    Order = 2,
    Item = 3,
    Training = 4,
    Evaluation = 5,
    Host = 6,
    Companions = 7,
    Hook = 8,
    Rounding = 9,
    Stage = 10,
    Block = 11,
    Subset = 12,
    Updates = 13,
}

pub(crate) fn derive(seed: u64, purpose: Purpose, position: &[u64]) -> u64 {
    position.iter().fold(mix(mix(seed) ^ purpose as u64), |state, &part| mix(state ^ part))
}

/// Each stage has a seed of its own, so it draws the same on whichever device it runs.
pub(crate) fn of_stage(micro_batch_seed: u64, stage: usize) -> u64 {
    derive(micro_batch_seed, Purpose::Stage, &[stage as u64])
}

/// One round of SplitMix64.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

pub(crate) fn host_rng(seed: u64) -> HostRng {
    HostRng::seed_from_u64(seed)
}

/// Fisher–Yates on the generator's raw output, because `rand` may change its own shuffle.
pub fn shuffle<T>(items: &mut [T], rng: &mut HostRng) {
    for last in (1..items.len()).rev() {
        let other = (u128::from(rng.next_u64()) * (last as u128 + 1)) >> 64;
        items.swap(last, other as usize);
    }
}

/// burn has one generator per process. Whoever seeds it holds this until they have finished drawing on `device`.
pub(crate) fn lock_generator(device: &Device) -> GeneratorLock {
    static GENERATOR: Mutex<()> = Mutex::new(());
    GeneratorLock { device: device.clone(), _guard: GENERATOR.lock().unwrap_or_else(PoisonError::into_inner) }
}

pub(crate) struct GeneratorLock {
    device: Device,
    _guard: MutexGuard<'static, ()>,
}

impl Drop for GeneratorLock {
    /// On a GPU, burn holds operations back to fuse them, and one that draws reads the generator only when it is
    /// launched.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // This launches them, and does not wait for the device. A flush would take the device's errors with it.
            let _ = self.device.memory_pool_usage();
        }
    }
}
