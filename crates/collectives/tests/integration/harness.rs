//! Runs the body of a test as a job of its own, and watches it from outside.
//!
//! The test process runs the test again, under a launcher if there is one, and there the body takes over. Each
//! process that gets through the body says so on standard error, so a failed assertion in any rank is noticed.

use std::{
    env,
    io::{self, Read, Write},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use fulmen_collectives::{Cluster, Error, Job, JobSpec, Result};

const INSIDE: &str = "FULMEN_TEST_INSIDE";
const FINISHED: &str = "finished the body";

/// Far longer than any test takes, so a test that needs the job's timeout to end fails instead.
const HANG: Duration = Duration::from_secs(90);

/// Takes over in the processes of the job. In the test process it does nothing.
pub(crate) fn in_ranks(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        body();
        finish();
    }
}

/// Counts this process as having passed.
pub(crate) fn finish() -> ! {
    say(FINISHED);
    std::process::exit(0)
}

/// One write, so that the lines of different ranks do not mix.
pub(crate) fn say(line: &str) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// The command that runs the current test's body, under the `launcher` command line unless that is empty. A
/// test in a module called `tcp` gets that transport.
pub(crate) fn command(launcher: &[&str]) -> Command {
    let (program, test) = (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let mut command = Command::new(if launcher.is_empty() { &*program } else { "env".as_ref() });
    if !launcher.is_empty() {
        command.args(launcher).arg(program);
    }
    command.args([&test, "--exact", "--nocapture", "--include-ignored"]);
    command.envs(test.contains("::tcp::").then_some(("FULMEN_TRANSPORT", "tcp")));
    command.env(INSIDE, "1").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// `mpirun` for this many ranks, talking over loopback only.
pub(crate) fn mpirun(ranks: usize) -> Command {
    let mut command =
        command(&["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", &ranks.to_string()]);
    command.envs([("OMPI_MCA_oob_tcp_if_include", "lo"), ("OMPI_MCA_btl_tcp_if_include", "lo")]);
    command.envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "tcp,self")]);
    command
}

pub(crate) const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/hosts.sh");

/// One node by hand in each of so many network namespaces.
pub(crate) fn on_hosts(count: usize) -> Command {
    let script = r#"export MASTER_ADDR=node0 MASTER_PORT=29500
        for number in $(seq 0 "$0"); do NODE_RANK=$number on-host "$number" "$@" & done; wait"#;
    command(&[HOSTS, &count.to_string(), "sh", "-c", script, &(count - 1).to_string()])
}

/// Runs `body` in a process with no launcher, and in the ranks that it spawns.
pub(crate) fn run(body: impl FnOnce()) -> Outcome {
    in_ranks(body);
    outcome_of(&mut command(&[]))
}

pub(crate) fn outcome_of(command: &mut Command) -> Outcome {
    wait(command.spawn().unwrap())
}

/// All ranks inherit the pipe for standard error, so this returns only when none is left.
pub(crate) fn wait(mut child: Child) -> Outcome {
    let (mut pipe, (sender, receiver)) = (child.stderr.take().unwrap(), mpsc::channel());
    thread::spawn(move || {
        let mut log = Vec::new();
        pipe.read_to_end(&mut log).unwrap();
        sender.send(log)
    });
    let Ok(log) = receiver.recv_timeout(HANG) else {
        _ = child.kill();
        panic!("the job still has processes after {HANG:?}");
    };
    Outcome { status: child.wait().unwrap(), log: String::from_utf8_lossy(&log).into_owned() }
}

#[must_use]
pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    pub(crate) log: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn assert_finished(&self, processes: usize) {
        assert_eq!(self.log.matches(FINISHED).count(), processes, "{}\n{}", self.status, self.log);
    }
}

pub(crate) fn start(nodes: usize, processes_per_node: usize) -> Job {
    Job::start(JobSpec::new(nodes, processes_per_node)).unwrap()
}

/// The rank that this process is going to have.
pub(crate) fn future_rank() -> usize {
    Cluster::detect().unwrap().map_or(0, |cluster| cluster.rank().unwrap())
}

pub(crate) fn assert_sums_ranks(job: &mut Job) {
    let group = job.group();
    let mut sum = [group.rank() as f32];
    group.all_reduce(&mut sum).unwrap();
    assert_eq!(sum[0] as usize, (0..group.world_size()).sum::<usize>());
}

#[track_caller]
pub(crate) fn assert_blames<T>(result: Result<T>, culprit: usize, words: &str) {
    match result.err() {
        Some(Error::RankFailed { rank, cause, .. }) if rank == culprit && cause.contains(words) => {}
        other => panic!("expected rank {culprit} and {words:?}, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_mentions<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// How the status of a process that has been [`kill`]ed reads.
pub(crate) const KILLED: &str = if cfg!(windows) { "exit code: 9" } else { "SIGKILL" };

#[cfg_attr(windows, allow(unsafe_code))]
pub(crate) fn kill(process: u32) {
    cfg_select! {
        unix => {
            use rustix::process::{Pid, Signal, kill_process};
            kill_process(Pid::from_raw(process as i32).unwrap(), Signal::KILL).unwrap();
        }
        windows => {
            use windows_sys::Win32::System::Threading::{OpenProcess, PROCESS_TERMINATE, TerminateProcess};
            // SAFETY: neither call takes a pointer, and the second fails on a null handle.
            assert_ne!(unsafe { TerminateProcess(OpenProcess(PROCESS_TERMINATE, 0, process), 9) }, 0);
        }
    }
}

pub(crate) fn die() -> ! {
    kill(std::process::id());
    get_stuck()
}

/// Outlasts [`HANG`], but not forever, so that a failing test leaves nothing behind for long.
pub(crate) fn get_stuck() -> ! {
    thread::sleep(2 * HANG);
    std::process::abort()
}

#[cfg(feature = "gloo")]
pub(crate) fn die_after(life: Duration) {
    thread::spawn(move || {
        thread::sleep(life);
        die()
    });
}
