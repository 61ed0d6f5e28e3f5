//! Running this program again as further ranks.

mod orphan;

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::{self, Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use self::orphan::{Guard, spawn_guarded};
use crate::{
    Cluster, Error, Launcher, Result,
    cluster::{Endpoint, Invitation},
    error::Attempt,
    history::history,
    transport::RankConfig,
};

/// How long to delay the report that a rank is gone, so that its parent can report the exit status instead.
pub(crate) const EXIT_STATUS_DELAY: Duration = Duration::from_millis(500);
/// Ranks that were launched together hit the same error within this time of each other.
pub(crate) const EARLY_FAILURE_WAIT: Duration = Duration::from_secs(2);
/// More than any host has devices for, and few enough that a mistyped count cannot exhaust the host.
const MAX_RANKS: usize = 512;

/// Returns the job's secret. A spawned rank also starts to watch its parent.
pub(crate) fn enter(RankConfig { shape, .. }: RankConfig, cluster: Option<&Cluster>) -> Result<String> {
    static HAS_ENTERED: AtomicBool = AtomicBool::new(false);
    require_room(if cluster.is_some() { shape.per_node } else { shape.size() })?;
    let Some(cluster) = cluster else {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(std::io::Error::other).attempting("draw a secret")?;
        return Ok(format!("{:032x}", u128::from_ne_bytes(bytes)));
    };
    if cluster.launcher() == Launcher::Fulmen {
        if HAS_ENTERED.swap(true, Ordering::Relaxed) {
            return Err(Error::Start(
                "a spawned rank can join only one job; keep the first `Job` and reuse it".to_owned(),
            ));
        }
        orphan::watch_parent()?;
    }
    Ok(cluster.secret.clone())
}

pub(crate) fn require_room(ranks: usize) -> Result<()> {
    let refusal = || format!("cannot start a world size of {ranks} on one host: the most is {MAX_RANKS}");
    if ranks > MAX_RANKS { Err(Error::InvalidArgument(refusal())) } else { Ok(()) }
}

/// Completes "its process ended".
pub(crate) fn describe_exit(status: Option<ExitStatus>) -> String {
    match status {
        Some(status) if status.code() == Some(101) => format!(" with {status}, that of a panic"),
        Some(status) => format!(" with {status}"),
        None => String::new(),
    }
}

/// The spawned ranks that are still running. Dropping them kills and reaps them.
#[derive(Default)]
pub(crate) struct Children(Vec<(usize, Child, Guard)>);

impl Children {
    /// Spawns the ranks that the launcher leaves to this one. With no `endpoint`, they meet in shared memory.
    /// `is_portable` makes Linux guard them as other Unix systems do.
    pub(crate) fn spawn(
        RankConfig { rank, shape, .. }: RankConfig,
        cluster: Option<&Cluster>,
        secret: &str,
        endpoint: Option<Endpoint>,
        is_portable: bool,
    ) -> Result<Self> {
        let ranks = match cluster.map(Cluster::launcher) {
            None => 1..shape.size(),
            Some(launcher) if launcher.starts_nodes() => rank + 1..rank + shape.per_node,
            Some(_) => 0..0,
        };
        let (mut children, parent, lone_runs) = (Self::default(), process::id(), history().lone_runs);
        for rank in ranks {
            let (secret, endpoint) = (secret.to_owned(), endpoint.clone());
            let invitation = Invitation { parent, rank, shape, secret, lone_runs, endpoint };
            let invitation = serde_json::to_string(&invitation).attempting("encode an invitation")?;
            let mut command = this_program()?;
            command.env(Invitation::VARIABLE, invitation).stdin(Stdio::null()).stdout(Stdio::null());
            let (child, guard) =
                spawn_guarded(&mut command, is_portable).attempting(&format!("spawn rank {rank}"))?;
            children.0.push((rank, child, guard));
        }
        Ok(children)
    }

    pub(crate) fn kill(&mut self, rank: usize) {
        self.0.iter_mut().filter(|(own, ..)| *own == rank).for_each(|(_, child, _)| _ = child.kill());
    }

    pub(crate) fn first_rank(&self) -> Option<usize> {
        self.0.first().map(|(rank, ..)| *rank)
    }

    /// Removes the ranks that have ended. The status is lost if the program reaps children itself.
    pub(crate) fn reap(&mut self) -> Vec<(usize, Option<ExitStatus>)> {
        let mut ended = Vec::new();
        self.0.retain_mut(|(rank, child, _)| {
            let Some(status) = child.try_wait().transpose() else { return true };
            ended.push((*rank, status.ok()));
            false
        });
        ended
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child, _)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child, _)| _ = child.wait());
    }
}

fn this_program() -> Result<Command> {
    let path = env::current_exe().attempting("find this executable")?;
    let arguments = match current_test(&path)? {
        Some(test) => [&test, "--exact", "--nocapture", "--include-ignored"].map(OsString::from).to_vec(),
        None => env::args_os().skip(1).collect(),
    };
    // The real path keeps the process's name in `ps`. After a rebuild it is gone, and the link still works.
    let needs_link = cfg!(target_os = "linux") && !path.exists();
    let mut command = Command::new(if needs_link { PathBuf::from("/proc/self/exe") } else { path });
    command.args(arguments);
    Ok(command)
}

/// Cargo ends the name of a test binary with a hash, and libtest runs each test on a thread named after it.
fn current_test(executable: &Path) -> Result<Option<String>> {
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    let is_hash = |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = name.trim_end_matches(" (deleted)").trim_end_matches(".exe");
    if !name.rsplit_once('-').is_some_and(|(_, suffix)| is_hash(suffix)) {
        return Ok(None);
    }
    match thread::current().name() {
        // A benchmark, or a test with a `main` of its own.
        Some("main") => Ok(None),
        Some(test) => Ok(Some(test.to_owned())),
        None => Err(Error::Start(
            "ranks cannot tell which test to run; start the job on the test's thread".to_owned(),
        )),
    }
}
