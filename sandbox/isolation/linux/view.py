"""The paths that programs count on, and that must not be the host's.

/tmp, /var/tmp and /dev/shm lead into the call's scratch folder. /proc shows the call's own
processes, and a few files in /etc are made up. Every other path goes on to Landlock, so a tool that
changes a path after it was read here gains nothing.
"""

import ctypes
import errno
import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from seccompy.syscalls import syscall_nr

from sandbox.addresses import listed
from sandbox.grants import Grants, inside
from sandbox.isolation.linux import procfs, redirect, terminals
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.syscalls import OPEN_FLAGS, PATHS, only_reads

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")  # nosec B108  # the names that are replaced
_IN_TEMPORARY = re.compile(rf"/*({'|'.join(_TEMPORARY)})(?:/+([^/]*)(.*))?", re.S)
_TERMINAL = re.compile(r"/dev/(?:ptmx|pts/ptmx|pts/\d+)")
_PROCESS = re.compile(r"/proc/(self|thread-self|\d+)((?:/task/\d+)?)(?:/(\w*))?/?", re.A)
# Not `mem`, and nothing that leads out of the process's folder or shows the host's network.
_ABOUT_PROCESS = """
    auxv cgroup children cmdline comm environ fd io limits maps mountinfo mounts smaps smaps_rollup
    stat statm status task
""".split()
_MADE_UP = {
    "/etc/passwd": "sandbox:x:{uid}:{gid}:sandbox:{home}:/bin/sh\n",
    "/etc/group": "sandbox:x:{gid}:\n",
    "/etc/hosts": "127.0.0.1 localhost {host}\n::1 localhost\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/resolv.conf": "nameserver 127.0.0.1\noptions use-vc attempts:1\n",  # asks over TCP
}
_SEALABLE, _ADD_SEALS, _ALL_SEALS = 0x3, 1033, 0xF

_syscall = ctypes.CDLL(None, use_errno=True).syscall


class View:
    """`granted` are all the paths that Landlock lets the tool reach. They stay what they are."""

    def __init__(self, grants: Grants, granted: Iterable[str], *, shares_run: bool) -> None:
        self._shares_run = shares_run
        self._files, self._granted = grants.files, list(granted)
        self._home, host = grants.env.get("HOME"), os.uname().nodename
        self._host = "" if listed(grants.network, host.lower()) else host
        found = filter(None, map(_IN_TEMPORARY.fullmatch, self._granted))
        self._real = {(match[1], match[2]) for match in found if match[2]}
        lasting = os.path.join(grants.files.copy, ".tmp")
        self._lasting = lasting if lasting in grants.files.write else None

    def owner(self, group: Group) -> object:
        """Groups with one owner reach each other's listeners."""
        return group.run_id if self._shares_run and group.run_id else group

    def differing(self, name: str) -> re.Pattern[bytes]:
        """How the paths start for which this system call must be shown to `answer`."""
        real = "|".join(re.escape(f"{root}/{entry}") + "[/\0]" for root, entry in self._real)
        starts = [rf"(?!{real or '$'})/*(?:{'|'.join(_TEMPORARY)})[/\0]"]
        starts += ["/proc[/\0]", "/dev/pt", *_MADE_UP] if name in OPEN_FLAGS else []
        return re.compile(os.fsencode("|".join(starts)))

    def answer(self, caller: Caller) -> bool:
        """False if the call's paths mean what they do on the host."""
        if caller.name not in PATHS or caller.thread in redirect.under_way:
            return False
        indexes = PATHS[caller.name]
        paths = {i: caller.read_path(caller.arguments[i]) for i in indexes if caller.arguments[i]}
        flags = caller.integer(OPEN_FLAGS[caller.name]) if caller.name in OPEN_FLAGS else None
        if flags is not None and self._open(caller, paths.get(indexes[0], ""), flags):
            return True
        moved = {i: new for i, path in paths.items() if (new := self.place(caller, path)) != path}
        if not moved or ("symlink" in caller.name and indexes[1] not in moved):
            return False  # a link that outlives the call keeps the text that it was given
        for index, path in moved.items():
            if (root := os.path.normpath("/" + paths[index].lstrip("/"))) in _TEMPORARY:
                if flags is None and caller.name != "chdir":
                    return False  # as a step on the way to somewhere else, the real one will do
                self._link_real_entries(root, self._folder(caller, root))
            elif only_reads(caller.name, caller.arguments) and _only_host_has(paths[index], path):
                return False  # "Permission denied" says more than "No such file"
        redirect.redirect(caller, moved)
        return True

    def place(self, caller: Caller, path: str) -> str:
        """Where a path leads for this call."""
        match = _IN_TEMPORARY.fullmatch(path)
        if not match or self._files.can_write(match[1]):
            return path
        root, name, rest = match.groups("")
        if name not in ("", os.curdir) and self._is_real(root, name):
            return path
        return f"{self._folder(caller, root)}/{name}{rest}"

    def _folder(self, caller: Caller, root: str) -> str:
        """A private copy has a folder that lasts for its run."""
        top = self._lasting if self._lasting and root.endswith("tmp") else caller.group.scratch
        if root == _TEMPORARY[0]:
            return top
        folder = f"{top}/.{root[1:].replace('/', '-')}"
        with suppress(FileExistsError):
            os.mkdir(folder)
        return folder

    def _is_real(self, root: str, name: str) -> bool:
        if (root, name) in self._real or name == os.pardir:
            return True
        if not os.path.lexists(f"{root}/{name}"):
            return False
        target = os.path.realpath(f"{root}/{name}")
        return any(inside(path, target) or inside(target, path) for path in self._granted)

    def _link_real_entries(self, root: str, folder: str) -> None:
        """For programs that walk down from /tmp one step at a time, as `mkdir -p` does."""
        handle = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)  # a tool can swap it
        try:
            for name in (name for parent, name in self._real if parent == root):
                with suppress(FileExistsError):
                    os.symlink(f"{root}/{name}", name, dir_fd=handle)
        finally:
            os.close(handle)

    def _open(self, caller: Caller, path: str, flags: int) -> bool:
        if flags & os.O_PATH:  # Landlock allows that everywhere
            return False
        if _TERMINAL.fullmatch(path):
            terminals.open_terminal(caller, path, flags)
            return True
        if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
            return False
        if path in _MADE_UP and not self._files.can_read(os.path.realpath(path)):
            facts = {"uid": os.getuid(), "gid": os.getgid(), "host": self._host}
            facts["home"] = self._home or caller.group.scratch
            opened = _in_memory(_MADE_UP[path].format(**facts))
        elif path in ("/proc", "/proc/"):  # its numbers are no secret: `stat` finds them too
            opened = os.open(path, os.O_RDONLY)
        elif path == "/proc/mounts":
            opened = _open_own(caller, "self", "", "mounts")
        elif (match := _PROCESS.fullmatch(path)) and (not match[3] or match[3] in _ABOUT_PROCESS):
            opened = _open_own(caller, *match.groups(""))
        else:
            return False
        try:
            caller.answer_with(opened, flags & os.O_CLOEXEC)
        finally:
            os.close(opened)
        return True


def _only_host_has(path: str, moved: str) -> bool:
    return not os.path.lexists(moved) and os.path.lexists(path)


def _open_own(caller: Caller, who: str, thread: str, name: str) -> int:
    if who == "thread-self":
        who, thread = str(caller.thread), f"/task/{caller.thread}"
    elif who == "self":
        who = str(procfs.process_of(caller.thread))
    # The folder stays with its process. If the id has passed to another by the check, it is dead.
    folder = os.open(f"/proc/{who}", os.O_PATH | os.O_DIRECTORY)
    try:
        if procfs.group_of(who) != caller.group.pid:
            raise failure(errno.ESRCH)
        return os.open(f".{thread}/{name}", os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
    finally:
        os.close(folder)


def _in_memory(text: str) -> int:
    """A file that is sealed, so that the tool cannot fill it."""
    made: int = _syscall(syscall_nr("memfd_create"), b"etc", _SEALABLE)  # not in every Python
    if made < 0:
        raise failure(ctypes.get_errno())
    os.pwrite(made, os.fsencode(text), 0)
    fcntl.fcntl(made, _ADD_SEALS, _ALL_SEALS)
    return made
