//! Shares a kernel's tasks among the threads of the current rayon pool.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rayon::{Scope, ThreadPool, ThreadPoolBuilder, Yield};

/// How many elements make a cheap elementwise task worth waking a thread for.
pub(crate) const ELEMENTS_IN_TASK: usize = 1 << 15;
/// How long the caller spins for the other threads. They seldom take longer, and sleeping would cost as much.
const LONGEST_SPIN: Duration = Duration::from_micros(300);

/// How long a helper looks for the next kernel before it sleeps. Waking it takes as long as a small product.
const LONGEST_WATCH: Duration = Duration::from_micros(300);

thread_local! {
    /// Whether this is a thread of the helpers' own pool that is not watching for work yet.
    static MAY_WATCH: Cell<bool> = const { Cell::new(false) };
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// How many threads [`map`] would use. Within a task it is one, because the others have tasks of their own.
pub(crate) fn available() -> usize {
    if IS_IN_TASK.get() { 1 } else { rayon::current_num_threads() }
}

/// The result of `work` on each task and its index, in the tasks' order.
///
/// The caller works too. rayon's iterators would put a caller from outside the pool to sleep, and wake two others.
pub fn map<T, R: Send>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(usize, T) -> R + Sync,
) -> Vec<R> {
    let threads = available().min(tasks.len());
    if threads <= 1 {
        return tasks.enumerate().map(|(index, task)| work(index, task)).collect();
    }
    let mut results: Vec<_> = (0..tasks.len()).map(|_| None).collect();
    let queue = Mutex::new(tasks.enumerate().zip(&mut results));
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || {
        let _mark = InTask::enter();
        while let Some(((index, task), result)) = next() {
            *result = Some(work(index, task));
        }
    };
    let helping = AtomicUsize::new(threads - 1);
    let help = || {
        drain();
        helping.fetch_sub(1, Relaxed);
        stay_awake();
    };
    in_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| help()));
        drain();
        let start = Instant::now();
        while helping.load(Relaxed) > 0 && start.elapsed() < LONGEST_SPIN {
            thread::yield_now();
        }
    });
    drop(queue);
    results.into_iter().flatten().collect()
}

/// A caller from outside any pool gets a pool with one thread fewer than the global one. In the global pool,
/// the spare thread would keep looking for work, and compete with the caller for its core.
fn in_scope<'scope>(work: impl FnOnce(&Scope<'scope>)) {
    static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
        let builder = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads() - 1);
        let builder = builder.thread_name(|index| format!("fulmen-kernels-{index}"));
        builder.start_handler(|_| MAY_WATCH.set(true)).build().ok()
    });
    match rayon::current_thread_index().is_none().then(|| HELPERS.as_ref()).flatten() {
        Some(helpers) => helpers.in_place_scope(work),
        None => rayon::in_place_scope(work),
    }
}

/// Keeps a helper from sleeping between kernels, as OpenMP does. It gives way to any other thread.
fn stay_awake() {
    if !MAY_WATCH.get() {
        return;
    }
    // A job of its own, or the kernel's scope would wait for it.
    rayon::spawn(|| {
        if !MAY_WATCH.replace(false) {
            return;
        }
        let mut idle_since = Instant::now();
        while idle_since.elapsed() < LONGEST_WATCH {
            match rayon::yield_now() {
                Some(Yield::Executed) => idle_since = Instant::now(),
                _ => thread::yield_now(),
            }
        }
        MAY_WATCH.set(true);
    });
}

struct InTask;

impl InTask {
    fn enter() -> Self {
        IS_IN_TASK.set(true);
        Self
    }
}

impl Drop for InTask {
    fn drop(&mut self) {
        IS_IN_TASK.set(false);
    }
}
