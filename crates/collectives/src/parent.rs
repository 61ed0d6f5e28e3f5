//! The process that started this one.

pub(crate) fn parent_id() -> Option<u32> {
    cfg_select! {
        unix => { Some(std::os::unix::process::parent_id()) }
        windows => { from_the_kernel() }
    }
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn from_the_kernel() -> Option<u32> {
    use windows_sys::{
        Wdk::System::Threading::{NtQueryInformationProcess, ProcessBasicInformation},
        Win32::System::Threading::{GetCurrentProcess, PROCESS_BASIC_INFORMATION},
    };
    let mut own = PROCESS_BASIC_INFORMATION::default();
    let (buffer, size) = ((&raw mut own).cast(), size_of_val(&own) as u32);
    // SAFETY: the buffer has the type and the size that this class of information needs.
    let status = unsafe {
        NtQueryInformationProcess(GetCurrentProcess(), ProcessBasicInformation, buffer, size, &mut 0)
    };
    (status >= 0).then_some(own.InheritedFromUniqueProcessId as u32)
}
