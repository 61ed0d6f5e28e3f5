//! An adapter's runtime, which burn starts once in a process and never stops.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use burn::tensor::wgpu::WgpuInitError;
use burn::tensor::{Device, DeviceKind};

use crate::tuning;

pub(crate) struct Runtime {
    pub(crate) device: Device,
    /// The first of wgpu's errors since the last submission. The later ones follow from it.
    fault: Arc<Mutex<Option<String>>>,
}

impl Runtime {
    pub(crate) fn of(kind: DeviceKind) -> Result<Arc<Self>> {
        static STARTED: LazyLock<Mutex<HashMap<DeviceKind, Arc<Runtime>>>> = LazyLock::new(Mutex::default);
        let mut started = lock(&STARTED);
        if let Some(runtime) = started.get(&kind) {
            return Ok(runtime.clone());
        }
        let runtime = Arc::new(Self::start(kind.clone())?);
        if kind == DeviceKind::Cpu {
            tuning::accept_any_software_kernel()?;
        }
        started.insert(kind, runtime.clone());
        Ok(runtime)
    }

    fn start(kind: DeviceKind) -> Result<Self> {
        // Otherwise a read copies its bytes only when they are first used, and an update in place may come first.
        burn_std::set_runtime_kind(burn_std::RuntimeKind::Async);
        let fault = Arc::<Mutex<Option<String>>>::default();
        let (device, setup) = match Device::wgpu_options().device_kind(kind.clone()).init_with_setup() {
            Ok(started) => started,
            // The program has used this adapter already.
            Err(WgpuInitError::Registration { .. }) => return Ok(Self { device: Device::wgpu(kind), fault }),
            Err(cause) => return Err(cause.into()),
        };
        // burn's own handler panics on the device's thread, which logs that and carries on.
        let first = fault.clone();
        setup.device.on_uncaptured_error(Arc::new(move |error| {
            lock(&first).get_or_insert_with(|| error.to_string());
        }));
        Ok(Self { device, fault })
    }

    /// Hands the queued operations to the driver, and does not wait for them to run.
    pub(crate) fn submit(&self) -> Result<()> {
        let flushed = self.device.flush();
        if let Some(fault) = lock(&self.fault).take() {
            bail!(fault);
        }
        Ok(flushed?)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
