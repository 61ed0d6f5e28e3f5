//! What Unix and Windows say of a file in different ways.

use std::fs::{self, File};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Opens a file or a folder, only to identify it.
pub fn open_any(path: &Path) -> io::Result<File> {
    cfg_select! {
        unix => { File::open(path) }
        windows => {
            use std::os::windows::fs::OpenOptionsExt;
            use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_BACKUP_SEMANTICS;
            File::options().access_mode(0).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
        }
    }
}

/// The volume of the file at `path`, and its number there.
pub(crate) fn file_id(path: &Path) -> io::Result<(u64, u64)> {
    cfg_select! {
        unix => { fs::metadata(path).map(|it| (it.dev(), it.ino())) }
        windows => { id_of(&open_any(path)?) }
    }
}

fn id_of(file: &File) -> io::Result<(u64, u64)> {
    cfg_select! {
        unix => { file.metadata().map(|it| (it.dev(), it.ino())) }
        windows => { winapi_util::file::information(file).map(|it| (it.volume_serial_number(), it.file_index())) }
    }
}

/// Whether `path` still leads to the open `file`.
pub fn leads_to(path: &Path, file: &File) -> bool {
    matches!((file_id(path), id_of(file)), (Ok(found), Ok(own)) if found == own)
}

/// Whether `path` is a symbolic link, or one of several hard links.
pub fn is_link(path: &Path) -> io::Result<bool> {
    let metadata = fs::symlink_metadata(path)?;
    let names = || {
        cfg_select! {
            unix => { io::Result::Ok(metadata.nlink()) }
            windows => { winapi_util::file::information(open_any(path)?).map(|it| it.number_of_links()) }
        }
    };
    Ok(metadata.is_symlink() || names()? > 1)
}

/// Whether `path` is a named pipe. It does not open it.
pub fn is_pipe(path: &Path) -> bool {
    cfg_select! {
        unix => { fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo()) }
        windows => { path.starts_with(r"\\.\pipe") }
    }
}

pub(crate) fn is_read_only(dir: &Path) -> bool {
    cfg_select! {
        unix => {
            use rustix::fs::{Access, access};
            use rustix::io::Errno;
            matches!(access(dir, Access::WRITE_OK), Err(Errno::ACCESS | Errno::PERM | Errno::ROFS))
        }
        windows => {
            use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
            // Only an attempt takes the access control lists into account.
            tempfile::tempfile_in(dir).is_err_and(|cause| matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem))
        }
    }
}

/// Undoes `OsStr::as_encoded_bytes`, on Windows only for a path in Unicode.
pub(crate) fn path_from_bytes(bytes: Vec<u8>) -> Option<PathBuf> {
    cfg_select! {
        unix => { Some(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into()) }
        windows => { String::from_utf8(bytes).ok().map(PathBuf::from) }
    }
}
