//! Running this program again as further ranks.

use std::{
    env,
    ffi::OsString,
    ops::Range,
    path::{Path, PathBuf},
    process::{self, Child, Command, ExitStatus, Stdio},
    thread,
};

use super::orphan::tie_to_parent;
use crate::{Error, Result, cluster::Invitation, error::Attempt, history::history, shape::Shape};

/// The spawned ranks that are still running. Dropping them kills and reaps them.
#[derive(Default)]
pub(super) struct Children(Vec<(usize, Child)>);

impl Children {
    pub(super) fn spawn(ranks: Range<usize>, shape: Shape, secret: &str) -> Result<Self> {
        let (mut children, parent, lone_runs) = (Self::default(), process::id(), history().lone_runs);
        for rank in ranks {
            let invitation = Invitation { parent, rank, shape, secret: secret.to_owned(), lone_runs };
            let invitation = serde_json::to_string(&invitation).attempting("encode an invitation")?;
            let mut command = this_program()?;
            command.env(Invitation::VARIABLE, invitation).stdin(Stdio::null()).stdout(Stdio::null());
            tie_to_parent(&mut command);
            children.0.push((rank, command.spawn().attempting(&format!("spawn rank {rank}"))?));
        }
        Ok(children)
    }

    pub(super) fn first_rank(&self) -> Option<usize> {
        self.0.first().map(|(rank, _)| *rank)
    }

    /// Removes the ranks that have ended. The status is lost if the program reaps children itself.
    pub(super) fn reap(&mut self) -> Vec<(usize, Option<ExitStatus>)> {
        let mut ended = Vec::new();
        self.0.retain_mut(|(rank, child)| {
            let Some(status) = child.try_wait().transpose() else { return true };
            ended.push((*rank, status.ok()));
            false
        });
        ended
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}

fn this_program() -> Result<Command> {
    let path = env::current_exe().attempting("find this executable")?;
    let arguments = match current_test(&path)? {
        Some(test) => [&test, "--exact", "--nocapture", "--include-ignored"].map(OsString::from).to_vec(),
        None => env::args_os().skip(1).collect(),
    };
    // The real path keeps the process's name in `ps`. After a rebuild it is gone, and the link still works.
    let mut command = Command::new(if path.exists() { path } else { PathBuf::from("/proc/self/exe") });
    command.args(arguments);
    Ok(command)
}

/// Cargo ends the name of a test binary with a hash, and libtest runs each test on a thread named after it.
fn current_test(executable: &Path) -> Result<Option<String>> {
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    let is_hash = |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !name.trim_end_matches(" (deleted)").rsplit_once('-').is_some_and(|(_, suffix)| is_hash(suffix)) {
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
