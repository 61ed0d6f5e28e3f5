//! Serves a recorder's devices to this process alone.

use std::net::{Ipv4Addr, TcpListener};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use burn::remote::RemoteHost;
use burn::tensor::Device;
use burn_remote::server::{BackendServer, TokenAuthorizer, WebSocketTransport};
use burn_router::BackendRouter;
use burn_std::config::{BurnConfig, RuntimeConfig};
use tokio::runtime::{Builder, Runtime};

use crate::recorder::DynRecorder;
use crate::router::{Address, Channel, SharedRecorder, lock};
use crate::{fused, sender};

/// With many more, the server would start on a step only when it has all been recorded.
const OPERATIONS_IN_FRAME: usize = 256;

/// One thread is enough, since it only moves bytes. burn handles each device's operations on another thread.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("fulmen-lazy").enable_all().build()
});

/// It lasts as long as the process, because a `fit` returns a model that still lives on it.
pub(crate) struct Server {
    pub(crate) recorder: SharedRecorder,
    host: RemoteHost,
    connections: Vec<OnceLock<Device>>,
    is_broken: AtomicBool,
}

impl Server {
    /// A server with this many `devices`. It is reused once the caller has dropped the `Arc` and every tensor.
    ///
    /// burn never closes a connection, and each has a thread that polls. A sweep of many runs would spend its
    /// cores on those if it did not reuse them.
    pub(crate) fn lease(devices: usize, recorder: Box<dyn DynRecorder>) -> Result<Arc<Self>> {
        static SERVERS: Mutex<Vec<Arc<Server>>> = Mutex::new(Vec::new());
        let mut servers = lock(&SERVERS);
        let is_free = |server: &&Arc<Self>| {
            Arc::strong_count(server) == 1 && server.connections.len() == devices && server.is_unused()
        };
        if let Some(server) = servers.iter().find(is_free) {
            *server.recorder.lock() = recorder;
            return Ok(server.clone());
        }
        let (recorder, addresses) = SharedRecorder::register(recorder, devices)?;
        let (host, connections) = (serve(addresses)?, vec![OnceLock::new(); devices]);
        let server = Self { recorder, host, connections, is_broken: AtomicBool::new(false) };
        Ok(servers.push_mut(Arc::new(server)).clone())
    }

    fn is_unused(&self) -> bool {
        self.catch_up(0..self.connections.len()).is_ok() && self.recorder.lock().is_unused()
    }

    pub(crate) fn connect(&self, index: usize) -> Result<Device> {
        let count = self.connections.len();
        let missing = || format!("there is no device {index}, only {count} in all; ask for fewer devices");
        let connection = self.connections.get(index).with_context(missing)?;
        let device = with_large_frames(|| Device::remote_options(&self.host).device_index(index).init())?;
        let device = device.context("cannot reach the lazy device over loopback")?;
        Ok(connection.get_or_init(|| device).clone())
    }

    /// Returns once the recorder has every operation that was issued on these devices.
    pub(crate) fn catch_up(&self, indices: impl IntoIterator<Item = usize>) -> Result<()> {
        let ask = || {
            for device in indices.into_iter().filter_map(|index| self.connections[index].get()) {
                // In a build with a GPU feature, burn holds operations back to fuse them.
                device.flush()?;
                sender::round_trip(device);
            }
            Ok(())
        };
        // A panic in burn's server ends that connection for good, and each later call on it panics too.
        let outcome =
            (!self.is_broken.load(Relaxed)).then(|| catch_unwind(AssertUnwindSafe(ask)).ok()).flatten();
        outcome.unwrap_or_else(|| {
            self.is_broken.store(true, Relaxed);
            bail!(
                "burn's server has stopped at an operation that it lacks, such as a cast between integer types; \
                 create the tensor in the type that is needed"
            )
        })
    }
}

/// A connection reads burn's configuration as it opens. By default it sends a frame for every four operations.
fn with_large_frames<T>(connect: impl FnOnce() -> T) -> Result<T> {
    static CONNECTING: Mutex<()> = Mutex::new(());
    let (_turn, own) = (lock(&CONNECTING), BurnConfig::get());
    let mut large = serde_json::to_value(own.as_ref())?;
    large["remote"]["flush_threshold"] = OPERATIONS_IN_FRAME.into();
    *BurnConfig::storage().lock() = Some(Arc::new(serde_json::from_value(large)?));
    let connection = connect();
    *BurnConfig::storage().lock() = Some(own);
    Ok(connection)
}

fn serve(devices: Vec<Address>) -> Result<RemoteHost> {
    let runtime = RUNTIME.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let url = format!("ws://{}", listener.local_addr()?);
    // Other users of the machine can reach loopback too.
    let token = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    let server = BackendServer::<BackendRouter<Channel>>::new(devices)
        .with_custom_op(fused::WHOLE, fused::receive)
        .with_custom_op(sender::BY_TICKET, sender::receive)
        .with_authorizer(TokenAuthorizer::new(token.as_str())?);
    // `serve` would install signal handlers and a logger.
    runtime.spawn(server.serve_async(WebSocketTransport::from_listener(listener)));
    Ok(RemoteHost::websocket(&url).with_credential(token.as_str()))
}
