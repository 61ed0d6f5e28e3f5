//! The communicators over a mock of NCCL, which logs its calls and moves no data.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::sync::Mutex;

use super::*;
use crate::nccl::api::IN_PROGRESS;

const ID: [u8; 128] = [9; _];
const REMOTE_ERROR: c_int = 6;

/// What a communicator points to. It is never freed, so that a test can read it after an abort.
type Log = Mutex<Vec<String>>;

thread_local! {
    static MADE: RefCell<Vec<&'static Log>> = const { RefCell::new(Vec::new()) };
    static GPU: Cell<usize> = const { Cell::new(0) };
    static IS_IN_A_GROUP: Cell<bool> = const { Cell::new(false) };
    /// What the communicators report when asked, and whether the streams have work.
    static STATE: Cell<(c_int, bool)> = const { Cell::new((SUCCESS, false)) };
}

fn log_line(handle: Handle, text: String) -> c_int {
    // SAFETY: every handle comes from `init_rank`.
    unsafe { &*handle.cast::<Log>() }.lock().unwrap().push(text);
    SUCCESS
}

fn log_call(handle: Handle, call: String) -> c_int {
    assert!(IS_IN_A_GROUP.get());
    log_line(handle, format!("GPU {}: {call}", GPU.get()))
}

fn logs() -> Vec<Vec<String>> {
    MADE.take().iter().map(|log| log.lock().unwrap().clone()).collect()
}

unsafe extern "C" fn get_unique_id(id: *mut UniqueId) -> c_int {
    // SAFETY: the caller passes an id.
    unsafe { *id = UniqueId(ID) };
    SUCCESS
}

unsafe extern "C" fn init_rank(
    out: *mut Handle,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: *mut Config,
) -> c_int {
    let log: &Log = Box::leak(Box::default());
    MADE.with_borrow_mut(|made| made.push(log));
    // SAFETY: the caller passes a place for the handle, and a configuration.
    unsafe {
        assert!(id.0 == ID && (*config).blocking == 0);
        *out = ptr::from_ref(log).cast_mut().cast();
        log_call(*out, format!("join as {rank} of {size}"))
    }
}

unsafe extern "C" fn get_async_error(_: Handle, status: *mut c_int) -> c_int {
    // SAFETY: the caller passes a status.
    unsafe { *status = STATE.get().0 };
    SUCCESS
}

extern "C" fn abort(handle: Handle) -> c_int {
    log_line(handle, "abort".to_owned())
}

extern "C" fn group_start() -> c_int {
    assert!(!IS_IN_A_GROUP.replace(true));
    SUCCESS
}

extern "C" fn group_end() -> c_int {
    assert!(IS_IN_A_GROUP.replace(false));
    IN_PROGRESS
}

extern "C" fn all_reduce(
    from: Address,
    to: Address,
    count: usize,
    _: c_int,
    _: c_int,
    handle: Handle,
    stream: Handle,
) -> c_int {
    log_call(handle, format!("sum {count} from {from:?} to {to:?} on {stream:?}"))
}

extern "C" fn reduce(
    _: Address,
    _: Address,
    _: usize,
    _: c_int,
    _: c_int,
    root: c_int,
    handle: Handle,
    _: Handle,
) -> c_int {
    log_call(handle, format!("sum onto {root}"))
}

extern "C" fn broadcast(
    _: Address,
    _: Address,
    _: usize,
    _: c_int,
    root: c_int,
    handle: Handle,
    _: Handle,
) -> c_int {
    log_call(handle, format!("copy from {root}"))
}

extern "C" fn get_error_string(_: c_int) -> *const c_char {
    c"the peer is gone".as_ptr()
}

impl GpuStream for usize {
    fn make_current(&self) -> Result<()> {
        GPU.set(*self);
        Ok(())
    }

    fn stream(&self) -> Handle {
        ptr::without_provenance_mut(0x10 + self)
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(!STATE.get().1)
    }
}

/// Process `rank` of three. The others echo its messages, and rank 0 has the id.
fn join(rank: usize, gpus: &[usize]) -> Result<Communicators<usize>> {
    let api = Api {
        get_unique_id,
        init_rank,
        get_async_error,
        abort,
        group_start,
        group_end,
        all_reduce,
        reduce,
        broadcast,
        get_error_string,
    };
    let gather =
        move |own: &[u8]| Ok(vec![if own.is_empty() && rank > 0 { ID.to_vec() } else { own.to_vec() }; 3]);
    let watchdog = Watchdog { gather: Box::new(gather), timeout: Duration::from_millis(1) };
    Communicators::join(api, watchdog, gpus.to_vec(), rank, 3)
}

fn run(communicators: &mut Communicators<usize>, collective: Collective) -> Result<()> {
    let buffers = [[1, 2], [3, 4]].map(|pair| pair.map(ptr::without_provenance_mut));
    // SAFETY: the mock touches no buffer.
    unsafe { communicators.run(collective, &buffers, 5) }
}

#[test]
fn each_gpu_has_its_own_rank_buffers_and_stream() -> Result<()> {
    run(&mut join(2, &[3, 1])?, Collective::AllReduce)?;
    let expected = [
        ["GPU 3: join as 4 of 6", "GPU 3: sum 5 from 0x1 to 0x2 on 0x13", "abort"],
        ["GPU 1: join as 5 of 6", "GPU 1: sum 5 from 0x3 to 0x4 on 0x11", "abort"],
    ];
    assert_eq!(logs(), expected);
    Ok(())
}

#[test]
fn a_root_reaches_nccl() -> Result<()> {
    let mut communicators = join(0, &[0])?;
    run(&mut communicators, Collective::Reduce { root: 2 })?;
    run(&mut communicators, Collective::Broadcast { root: 1 })?;
    assert_eq!(logs(), [["GPU 0: join as 0 of 3", "GPU 0: sum onto 2", "GPU 0: copy from 1"]]);
    Ok(())
}

#[test]
fn a_collective_that_stalls_or_fails_is_aborted_and_so_are_later_ones() -> Result<()> {
    for (state, message) in [
        ((IN_PROGRESS, false), "raise collective_timeout"),
        ((SUCCESS, true), "raise collective_timeout"),
        ((REMOTE_ERROR, true), "NCCL failed with `the peer is gone`"),
    ] {
        STATE.set((SUCCESS, false));
        let mut communicators = join(0, &[0, 1])?;
        STATE.set(state);
        for message in [message, "an earlier NCCL collective failed"] {
            let error = run(&mut communicators, Collective::AllReduce).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
        assert_eq!(Vec::from_iter(logs().iter().map(|log| log[2..].concat())), ["abort", "abort"]);
    }
    Ok(())
}

#[test]
fn a_join_that_stalls_is_aborted() {
    STATE.set((IN_PROGRESS, false));
    assert!(join(0, &[0]).err().unwrap().to_string().contains("raise collective_timeout"));
    assert_eq!(logs(), [["GPU 0: join as 0 of 3", "abort"]]);
}
