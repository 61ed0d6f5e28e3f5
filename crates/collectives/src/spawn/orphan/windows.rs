//! Each rank is in a job object, whose processes Windows ends when the last handle to it closes.
#![allow(unsafe_code)]

use std::{
    io,
    os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle},
    process::{Child, Command},
    ptr,
};

use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, SetInformationJobObject,
};

pub(in crate::spawn) struct Guard {
    job: OwnedHandle,
}

/// Starts a process that dies with this one.
pub(in crate::spawn) fn spawn_guarded(
    command: &mut Command,
    _is_portable: bool,
) -> io::Result<(Child, Guard)> {
    let guard = Guard { job: job_object()? };
    let mut child = command.spawn()?;
    // SAFETY: both handles are open.
    if unsafe { AssignProcessToJobObject(guard.job.as_raw_handle(), child.as_raw_handle()) } == 0 {
        let cause = io::Error::last_os_error();
        // A process that has ended cannot be assigned, and its exit status says more.
        if !matches!(child.try_wait(), Ok(Some(_))) {
            _ = child.kill();
            return Err(cause);
        }
    }
    Ok((child, guard))
}

/// The job object still guards a rank that has joined.
pub(in crate::spawn) fn watch_parent() -> crate::Result<()> {
    Ok(())
}

fn job_object() -> io::Result<OwnedHandle> {
    // SAFETY: both arguments may be null, and the result is null or a new handle.
    let job = unsafe { HandleOrNull::from_raw_handle(CreateJobObjectW(ptr::null(), ptr::null())) };
    let job = OwnedHandle::try_from(job).map_err(|_| io::Error::last_os_error())?;
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    // As on Unix, a rank's own subprocesses are left alone.
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
    let (buffer, size) = ((&raw const limits).cast(), size_of_val(&limits) as u32);
    // SAFETY: the buffer has the type and the size that this class of information needs.
    let is_set = unsafe {
        SetInformationJobObject(job.as_raw_handle(), JobObjectExtendedLimitInformation, buffer, size)
    };
    if is_set == 0 { Err(io::Error::last_os_error()) } else { Ok(job) }
}
