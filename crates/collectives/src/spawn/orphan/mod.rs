//! Making sure that a spawned rank does not outlive its parent, whatever code it is in.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub(super) use self::unix::{Guard, spawn_guarded, watch_parent};
#[cfg(windows)]
pub(super) use self::windows::{Guard, spawn_guarded, watch_parent};
