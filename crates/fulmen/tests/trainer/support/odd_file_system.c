// A preload library that gives a process the limits of other file systems, and can kill it before a rename.
//
// FS is a list out of:
//   noexch     two names cannot be swapped in one step, as on NFS
//   nolink     no hard links, as on exFAT
//   nolock     no locks, as on Lustre without `flock`
//   nodirsync  a folder cannot be synced, as on CIFS
//   nomove     a folder cannot be renamed, as on a mounted bucket, where no run can save
// KILL_AT=N kills the process before its Nth rename, not counting that which only tries the file system out.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ORIGINAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static int has(const char *limit) {
    const char *limits = getenv("FS");
    return limits && strstr(limits, limit);
}

static int fail(int code) {
    errno = code;
    return -1;
}

int rename(const char *from, const char *to) {
    static atomic_int renames;
    const char *fatal = getenv("KILL_AT");
    struct stat status;
    if (has("nomove") && stat(from, &status) == 0 && S_ISDIR(status.st_mode)) {
        return fail(EOPNOTSUPP);
    }
    if (fatal && !strstr(from, "/.probe") && ++renames == atoi(fatal)) {
        kill(getpid(), SIGKILL);
    }
    return ORIGINAL(rename)(from, to);
}

int fsync(int file) {
    struct stat status;
    int is_folder = fstat(file, &status) == 0 && S_ISDIR(status.st_mode);
    return is_folder && has("nodirsync") ? fail(EINVAL) : ORIGINAL(fsync)(file);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return has("nolink") ? fail(EPERM) : ORIGINAL(linkat)(from_folder, from, to_folder, to, flags);
}

int flock(int file, int operation) {
    return has("nolock") ? fail(ENOLCK) : ORIGINAL(flock)(file, operation);
}

// The swap is a system call that does not go through the C library.
__attribute__((constructor)) static void forbid_exchange(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (has("noexch") &&
        (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))) {
        abort();
    }
}
