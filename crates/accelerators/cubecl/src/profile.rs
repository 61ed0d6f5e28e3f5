//! Counts the kernels that the process launches, burn's among them, and times them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cubecl::logging::{LaunchObservation, LaunchObserver, TimingMethod, TimingRequest};
use fulmen_fused::KernelTime;

/// A profile that is being taken. A process has one at a time.
pub struct Profile {
    observer: Arc<Observer>,
    _observation: LaunchObservation,
}

struct Observer {
    is_timed: bool,
    kernels: Mutex<BTreeMap<&'static str, (usize, Duration)>>,
}

impl Profile {
    /// If it `is_timed`, the kernels run one at a time. Operations that burn still holds back will count.
    pub fn start(is_timed: bool) -> Self {
        let observer = Arc::new(Observer { is_timed, kernels: Mutex::default() });
        Self { _observation: LaunchObservation::new(observer.clone()), observer }
    }

    /// Each kernel's launches so far.
    pub fn finish(self) -> Vec<KernelTime> {
        let kernel =
            |(&name, &(launches, time)): (&&str, _)| KernelTime { name: name.to_owned(), launches, time };
        self.observer.kernels().iter().map(kernel).collect()
    }
}

impl Observer {
    fn kernels(&self) -> MutexGuard<'_, BTreeMap<&'static str, (usize, Duration)>> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn without_generics(kernel: &str) -> &str {
    kernel.split_once('<').map_or(kernel, |(name, _)| name)
}

impl LaunchObserver for Observer {
    fn launched(&self, kernel: &'static str) {
        self.kernels().entry(without_generics(kernel)).or_default().0 += 1;
    }

    fn timing(&self) -> TimingRequest {
        if self.is_timed { TimingRequest::Resolved } else { TimingRequest::None }
    }

    fn timed(&self, kernel: &'static str, time: Duration, _: TimingMethod) {
        self.kernels().entry(without_generics(kernel)).or_default().1 += time;
    }
}
