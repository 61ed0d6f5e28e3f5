//! Makes a rank's collectives one after another, on a thread of their own if they are to run beside its work.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use anyhow::anyhow;
use burn::tensor::{Device, Tensor};

use super::protocol::{Answer, BlockKey, Call, GatherBlock, Protocol, ReduceBucket, Request};
use super::world::World;
use super::{Backend, Group};
use crate::error::{Error, Result, guard_own};
use crate::model::Tensors;

type Job = (Call, Sender<Result<Answer>>);

/// Every method but those that set it up is a request of the [`Protocol`].
pub(crate) struct Coordinator {
    world: Arc<World>,
    shared: Arc<Shared>,
    /// The thread starts with the first request that does not wait, and ends with this sender.
    queue: OnceLock<Sender<Job>>,
    pass: AtomicU32,
}

struct Shared {
    protocol: Mutex<Protocol>,
    queued: AtomicUsize,
    /// Why no more requests are made.
    end: OnceLock<String>,
    /// The same until a [restart](Coordinator::restart).
    failure: Mutex<Option<String>>,
}

/// A block of weights that is on its way.
pub(crate) struct Fetch(Receiver<Result<Answer>>);

impl Fetch {
    pub(crate) fn wait(&self) -> Result<Vec<Tensor<1>>> {
        Ok(wait_for(&self.0)?.tensors)
    }
}

fn wait_for(answer: &Receiver<Result<Answer>>) -> Result<Answer> {
    answer
        .recv()
        .unwrap_or_else(|_| Err(Error::Distributed(anyhow!("the thread for collectives is not running"))))
}

impl Shared {
    fn protocol(&self) -> MutexGuard<'_, Protocol> {
        self.protocol.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn make(&self, call: Call) -> Result<Answer> {
        let mut protocol = self.protocol();
        if let Some(reason) = self.failure().as_ref().or(self.end.get()) {
            return Err(Error::Distributed(anyhow!(reason.clone())));
        }
        guard_own(|| protocol.make(call)).inspect_err(|error| *self.failure() = Some(error.to_string()))
    }

    fn failure(&self) -> MutexGuard<'_, Option<String>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Coordinator {
    pub(super) fn new(backend: Arc<dyn Backend>, world: Arc<World>) -> Self {
        let protocol = Mutex::new(Protocol::new(backend, world.clone()));
        let (queued, end, failure) = Default::default();
        Self {
            world,
            shared: Arc::new(Shared { protocol, queued, end, failure }),
            queue: OnceLock::new(),
            pass: AtomicU32::new(0),
        }
    }

    pub(super) fn rank(&self) -> usize {
        self.world.rank()
    }

    pub(super) fn use_devices(&self, group: Group, device: Device) {
        self.shared.protocol().devices = Some((group, device));
    }

    /// From now on any rank may ask for weights at any time, and the others serve it at their next collective.
    pub(crate) fn serve_weights(&self, gather: GatherBlock) {
        self.shared.protocol().gather_block = Some(gather);
    }

    /// Starts a new sum of buckets.
    pub(crate) fn reduce_with(&self, reduce: ReduceBucket) {
        let mut protocol = self.shared.protocol();
        (protocol.reduce_bucket, protocol.reduced) = (Some(reduce), None);
    }

    /// That sum. It is complete after an [`all_gather`](Self::all_gather).
    pub(crate) fn take_reduced(&self) -> Option<Tensors> {
        self.shared.protocol().reduced.take()
    }

    /// Fails every request that is queued or still to come.
    pub(super) fn close(&self, reason: impl ToString) {
        self.shared.end.get_or_init(|| reason.to_string());
    }

    /// Takes requests again after a rank was lost. Those that are still queued fail at once.
    pub(super) fn restart(&self) {
        while self.shared.queued.load(SeqCst) > 0 && self.shared.failure().is_some() {
            thread::yield_now();
        }
        self.shared.protocol().forget_buckets();
        *self.shared.failure() = None;
        self.pass.store(0, SeqCst);
    }

    /// Waits for the request in progress, and lets go of the devices.
    pub(super) fn end(&self) {
        self.close("the run has ended");
        let mut protocol = self.shared.protocol();
        (protocol.devices, protocol.gather_block, protocol.reduce_bucket) = (None, None, None);
    }

    /// Tells the others, with the next request, that this rank's step will ask for no more in that pass.
    pub(super) fn end_pass(&self) {
        self.pass.fetch_add(1, SeqCst);
    }

    pub(super) fn all_gather(&self, payload: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.pass.store(0, SeqCst);
        Ok(self.make(Call { payload, ..Call::default() })?.payloads)
    }

    /// Waits until all ranks are here with no request open, so that they can make a collective of their own.
    pub(super) fn settle(&self) -> Result<()> {
        self.all_gather(Vec::new()).map(drop)
    }

    /// It also passes if other ranks are in an [`all_gather`](Self::all_gather) instead.
    pub(crate) fn barrier(&self) -> Result<()> {
        self.make(self.call(Request::Barrier)).map(drop)
    }

    pub(crate) fn fetch(&self, key: BlockKey) -> Result<Vec<Tensor<1>>> {
        Ok(self.make(self.call(Request::Fetch(key)))?.tensors)
    }

    pub(crate) fn prefetch(&self, key: BlockKey) -> Fetch {
        Fetch(self.start(self.call(Request::Fetch(key))))
    }

    /// Each bucket has its number, and the gradients of each of this process's devices. A failure shows at the
    /// next request.
    pub(crate) fn offer(&self, buckets: Vec<(usize, Vec<Tensors>)>, waits: bool) {
        let describe = |(index, sums): &(usize, Vec<Tensors>)| {
            (*index, sums.iter().flat_map(Tensors::indices).collect())
        };
        let call = self.call(Request::Offer(buckets.iter().map(describe).collect()));
        let call = Call { buckets: buckets.into_iter().map(|(_, sums)| sums).collect(), ..call };
        if waits { drop(self.make(call)) } else { drop(self.start(call)) }
    }

    /// Each rank's `payload`, or nothing for a rank whose step does not ask for this in the same pass.
    pub(super) fn gather_in_step(&self, payload: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(self.make(Call { payload, ..self.call(Request::Rows) })?.payloads)
    }

    /// Sums the ranks' gradients of the pass's gather number `index`, in f32.
    pub(super) fn sum_in_step(&self, index: usize, term: Tensor<1>) -> Result<Tensor<1>> {
        let call = self.call(Request::Sum { index, length: term.dims()[0] });
        Ok(self.make(Call { term: Some(term), ..call })?.tensors.remove(0))
    }

    fn call(&self, request: Request) -> Call {
        Call { request, pass: self.pass.load(SeqCst), ..Call::default() }
    }

    fn make(&self, call: Call) -> Result<Answer> {
        if self.shared.queued.load(SeqCst) == 0 {
            self.shared.make(call)
        } else {
            wait_for(&self.start(call))
        }
    }

    fn start(&self, call: Call) -> Receiver<Result<Answer>> {
        let queue = self.queue.get_or_init(|| {
            let ((queue, jobs), shared) = (channel::<Job>(), self.shared.clone());
            // If it cannot start, `jobs` is dropped, and every wait fails.
            _ = thread::Builder::new().name("fulmen-collectives".to_owned()).spawn(move || {
                for (call, answer) in jobs {
                    let outcome = shared.make(call);
                    shared.queued.fetch_sub(1, SeqCst);
                    _ = answer.send(outcome);
                }
            });
            queue
        });
        let (sender, answer) = channel();
        self.shared.queued.fetch_add(1, SeqCst);
        _ = queue.send((call, sender));
        answer
    }
}
