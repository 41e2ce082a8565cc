"""The seccomp filters. A system call that is not in a table fails with ENOSYS.

Every filter checks the architecture first, and kills a process that uses a foreign one. The x32
calls have numbers of their own, which are in no table.
"""

import errno
import mmap
import os
import signal
import socket
import termios
from collections.abc import Iterator, Sequence
from functools import cache

from seccompy import Action, CmpOp, Filter
from seccompy.syscalls import X86_64_SYSCALLS, syscall_nr

Test = tuple[int, int, int, int]
Row = tuple[str, int, list[Test]]  # calls, action, tests on the arguments; the first match wins

ALLOW, ASK = int(Action.ALLOW), int(Action.USER_NOTIF)
PRETEND = int(Action.ERRNO)  # reports success, and does nothing
REFUSE = PRETEND | errno.EPERM

# Numbers are the same on both architectures. Not every build of Python has names for them.
CLONE_THREAD = 0x10000
_CLONE_FILES = 0x400
_CLOSE_RANGE_UNSHARE = 2
O_TMPFILE = 0o20000000
_TCP_USER_TIMEOUT = 18
_CLONE_ESCAPES = 0x7E020000 | 0x8000 | 0x800000  # any namespace, CLONE_PARENT, CLONE_UNTRACED
_AT_FDCWD = -100 & 0xFFFFFFFF
_MSG_FASTOPEN = 0x20000000
_PR_SET_CHILD_SUBREAPER = 36

# These act on the process itself, or on files, where Landlock judges them.
_HARMLESS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close
    dup dup2 dup3 pipe pipe2 sendfile copy_file_range splice tee flock fsync fdatasync
    sync_file_range ftruncate fadvise64 readahead
    fstat fstatfs getdents getdents64 getcwd fchdir umask
    brk munmap mremap mprotect msync madvise mincore membarrier map_shadow_stack
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    futex set_robust_list set_tid_address rseq arch_prctl sched_yield sched_getaffinity
    sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min getcpu
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend
    sigaltstack restart_syscall pause alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid
    getgroups getpriority getrlimit setrlimit getrusage capget uname sysinfo getrandom
    setuid setgid setresuid setresgid setreuid setregid
    execveat exit exit_group wait4 waitid pidfd_open setpgid
    recvfrom recvmsg recvmmsg shutdown getsockname getpeername getsockopt
"""
_NAMING = "mkdir mkdirat rename renameat renameat2 link linkat symlink symlinkat"
WRITES = f"open openat creat mknod mknodat truncate {_NAMING}"
DELETES = "unlink unlinkat rmdir"
METADATA = "chmod fchmod fchmodat fchmodat2 utime utimes futimesat utimensat"
# Landlock judges these, or they only ask about a file. A `View` must see their paths all the same.
_BY_PATH = "stat lstat statfs access readlink chdir rmdir unlink execve"
_BY_FOLDER_AND_PATH = "newfstatat statx faccessat faccessat2 readlinkat unlinkat"
# Which arguments of a call are paths.
PATHS = {
    name: indexes
    for names, indexes in {
        f"{_BY_PATH} open creat mknod truncate mkdir chmod utime utimes": (0,),
        f"{_BY_FOLDER_AND_PATH} openat mknodat mkdirat": (1,),
        "fchmodat fchmodat2 futimesat utimensat": (1,),
        "rename link symlink": (0, 1),
        "renameat renameat2 linkat": (1, 3),
        "symlinkat": (0, 2),
    }.items()
    for name in names.split()
}
OPEN_FLAGS = {"open": 1, "openat": 2}  # which argument they are
SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_ATTRIBUTES = """
    setxattr lsetxattr fsetxattr getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    removexattr lremovexattr fremovexattr
"""
# Left out: F_SETOWN and F_SETSIG signal others, F_SETLEASE and F_NOTIFY watch them.
_FCNTLS = (
    *(0, 1030),  # DUPFD, DUPFD_CLOEXEC
    *(1, 2, 3, 4, 1032),  # GETFD, SETFD, GETFL, SETFL, GETPIPE_SZ
    *(5, 6, 7, 36, 37, 38),  # GETLK, SETLK, SETLKW, and their OFD forms
)
_IOCTLS = ("TCGETS", "TIOCGWINSZ", "FIONREAD", "FIONBIO", "FIOCLEX", "FIONCLEX")
_TERMINAL_IOCTLS = (
    *range(0x5402, 0x5405),  # TCSETS, TCSETSW, TCSETSF
    *range(0x402C542B, 0x402C542E),  # the same for termios2
    *(0x802C542A, 0x5409, 0x540B),  # TCGETS2, TCSBRK, TCFLSH
    *(0x5414, 0x80045430, 0x40045431),  # TIOCSWINSZ, TIOCGPTN, TIOCSPTLCK
)
_PRCTLS = (1, 2, 3, 15, 16, 23, 38, 39)  # death signal, name, reading rights, NO_NEW_PRIVS
_SOCKET_OPTIONS = {
    socket.SOL_SOCKET: "SO_REUSEADDR SO_KEEPALIVE SO_LINGER SO_RCVTIMEO SO_SNDTIMEO",
    socket.IPPROTO_TCP: "TCP_NODELAY TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT",
}


@cache
def template_filter(
    *,
    network: bool,
    processes: bool,
    landlock_sees_truncate: bool,
    guards_writes: bool = False,
    screens: bool = False,
    unix: bool = False,
) -> bytes:
    """For the template, and so for every worker. `unix` adds what ordinary programs count on."""
    rows = [
        *(_screening_rows() if screens else ()),
        *(_unix_rows() if unix else ()),
        *_file_rows(landlock_sees_truncate, guards_writes or unix, unix),
        *_process_rows(processes),
        *_socket_rows(network or unix),
        (_HARMLESS, ALLOW, []),
    ]
    return _compile(PRETEND | errno.ENOSYS, rows)


@cache
def worker_filter(*, processes: bool) -> bytes:
    """Takes from a worker what only the template needs. The stricter of two filters wins."""
    rows: list[Row] = [
        ("prctl", REFUSE, [_is(0, _PR_SET_CHILD_SUBREAPER)]),
        ("seccomp landlock_restrict_self", REFUSE, []),
    ]
    if not processes:  # otherwise the supervisor answers `setpgid`
        rows += [("setpgid", PRETEND, [])]
        rows += [("clone", REFUSE, [_lacks(0, CLONE_THREAD)]), ("execve execveat", REFUSE, [])]
    return _compile(ALLOW, rows)


def only_reads(name: str, arguments: Sequence[int]) -> bool:
    return name in OPEN_FLAGS and not arguments[OPEN_FLAGS[name]] & (os.O_ACCMODE | os.O_CREAT)


def numbers(names: str) -> dict[int, str]:
    """Leaves out the old calls that aarch64 never had."""
    found = {}
    for name in names.split():
        try:
            found[syscall_nr(name)] = name
        except ValueError:
            if name not in X86_64_SYSCALLS:
                raise
    return found


def _screening_rows() -> Iterator[Row]:
    for name, flags in OPEN_FLAGS.items():
        yield name, ASK, [_lacks(flags, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC)]
    yield DELETES, ASK, []


def _unix_rows() -> Iterator[Row]:
    # A path that comes with a folder's descriptor is nearly always relative to it.
    yield _BY_PATH, ASK, []
    yield _BY_FOLDER_AND_PATH, ASK, [_is(0, _AT_FDCWD)]
    yield "socket", ALLOW, [_is(0, socket.AF_UNIX), _of_type(socket.SOCK_STREAM)]
    yield "bind listen getsockname getpeername", ASK, []
    yield "accept accept4", ALLOW, []
    yield from (("ioctl", ALLOW, [_is(1, request)]) for request in _TERMINAL_IOCTLS)
    yield "ioctl", PRETEND, [_is(1, termios.TIOCSCTTY)]  # it needs a session, as `setsid` does


def _file_rows(landlock_sees_truncate: bool, guards_writes: bool, unix: bool) -> Iterator[Row]:
    for name, flags in OPEN_FLAGS.items():
        for creates in (os.O_CREAT, O_TMPFILE):
            for set_id in (0o4000, 0o2000):
                yield name, REFUSE, [_has(flags, creates), _has(flags + 1, set_id)]
        if not landlock_sees_truncate:
            for no_writing in (os.O_RDONLY, os.O_ACCMODE):
                mask = os.O_ACCMODE | os.O_TRUNC
                yield name, REFUSE, [(flags, CmpOp.MASKED_EQ, no_writing | os.O_TRUNC, mask)]
        reads = _lacks(flags, os.O_ACCMODE | os.O_CREAT)
        if unix:
            yield name, ASK, [reads, _is(0, _AT_FDCWD)] if name == "openat" else [reads]
        yield name, ALLOW, [reads]
    yield f"{_BY_PATH} {_BY_FOLDER_AND_PATH}", ALLOW, []
    write = ASK if guards_writes else ALLOW
    yield "creat mknod", write, [_lacks(1, 0o6000)]
    yield "mknodat", write, [_lacks(2, 0o6000)]
    yield "truncate", write if landlock_sees_truncate else REFUSE, []
    yield f"open openat {_NAMING}", write, []
    yield METADATA, ASK, []
    yield "chown lchown fchown fchownat", PRETEND, []
    yield f"{_ATTRIBUTES} fallocate", PRETEND | errno.EOPNOTSUPP, []
    yield from (("fcntl", ALLOW, [_is(1, command)]) for command in _FCNTLS)
    yield "fcntl", PRETEND | errno.EINVAL, []
    yield from (("ioctl", ALLOW, [_is(1, getattr(termios, name))]) for name in _IOCTLS)
    yield "ioctl", PRETEND | errno.ENOTTY, []
    # No limit of the kernel's counts shared memory, so the supervisor does.
    yield "mmap", ASK, [_has(3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)]
    yield "mmap", ALLOW, [_lacks(3, 0x40000)]  # MAP_HUGETLB is not counted, so it is refused


def _process_rows(processes: bool) -> Iterator[Row]:
    # clone3 hides its flags in memory, so it is left out, and libc falls back on clone.
    # A thread may not have descriptors of its own, where the meter would not see them.
    yield "clone", REFUSE, [_has(0, CLONE_THREAD), _lacks(0, _CLONE_FILES)]
    yield "close_range", ALLOW, [_lacks(2, _CLOSE_RANGE_UNSHARE)]
    yield "clone", ASK, [_lacks(0, _CLONE_ESCAPES), _has(0, CLONE_THREAD)]
    yield "clone", ASK if processes else ALLOW, [_lacks(0, _CLONE_ESCAPES)]
    yield "fork vfork", ASK if processes else REFUSE, []
    if processes:
        yield "setsid setpgid getpgrp getpgid", ASK, []
        sets_handler = (1, CmpOp.NE, 0, 2**64 - 1)
        for number in (signal.SIGCHLD, signal.SIGPROF, signal.SIGVTALRM):
            yield "rt_sigaction", ASK, [_is(0, number), sets_handler]
    yield "setsid", PRETEND, []
    yield SIGNALS, ASK, []
    yield "prlimit64 sched_setaffinity", ALLOW, [_is(0, 0)]
    yield "setpriority", ALLOW, [_is(0, os.PRIO_PROCESS), _is(1, 0)]
    yield from (("prctl", ALLOW, [_is(0, n)]) for n in (*_PRCTLS, _PR_SET_CHILD_SUBREAPER))
    yield "prctl", PRETEND | errno.EINVAL, []
    yield "seccomp landlock_restrict_self", ALLOW, []
    yield "clone prlimit64 sched_setaffinity setpriority ptrace", REFUSE, []


def _socket_rows(network: bool) -> Iterator[Row]:
    # Not datagrams: such a pair can send to any socket that has a name.
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        yield "socketpair", ALLOW, [_is(0, socket.AF_UNIX), _of_type(kind)]
    if network:
        yield "connect", ASK, []
        yield "getsockopt", ASK, [_is(1, socket.SOL_SOCKET), _is(2, socket.SO_ERROR)]
        for family in (socket.AF_INET, socket.AF_INET6):
            for protocol in (0, socket.IPPROTO_TCP):
                tests = [_is(0, family), _of_type(socket.SOCK_STREAM), _is(2, protocol)]
                yield "socket", ALLOW, tests
    yield "sendto sendmmsg", ALLOW, [_lacks(3, _MSG_FASTOPEN)]  # it connects as it sends
    yield "sendmsg", ALLOW, [_lacks(2, _MSG_FASTOPEN)]
    for level, options in _SOCKET_OPTIONS.items():
        for option in options.split():
            yield "setsockopt", ALLOW, [_is(1, level), _is(2, getattr(socket, option))]
    yield "setsockopt", ALLOW, [_is(1, socket.IPPROTO_TCP), _is(2, _TCP_USER_TIMEOUT)]
    yield "setsockopt", PRETEND, []
    refused = "socket socketpair connect bind listen accept accept4 sendto sendmsg sendmmsg"
    yield refused, REFUSE, []


def _of_type(kind: int) -> Test:
    return 1, CmpOp.MASKED_EQ, kind, 0xF


def _is(argument: int, value: int) -> Test:
    return argument, CmpOp.MASKED_EQ, value, 0xFFFFFFFF  # the kernel reads only these bits


def _has(argument: int, bits: int) -> Test:
    return argument, CmpOp.MASKED_EQ, bits, bits


def _lacks(argument: int, bits: int) -> Test:
    return argument, CmpOp.MASKED_EQ, 0, bits


def _compile(default: int, rows: list[Row]) -> bytes:
    program = Filter(default)
    for names, action, tests in rows:
        for number in numbers(names):
            if action == ALLOW:
                program.allow(number, args=tests)
            elif action == ASK:
                program.notify(number, args=tests)
            else:
                program.errno(number, action & 0xFFFF, args=tests)
    return program.program
