"""The files that every tool may read: the interpreter, and the system's programs and libraries."""

import glob
import os
import re
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache

from sandbox.grants import inside
from sandbox.isolation.job import PACKAGE

# Not all of /usr or of a prefix: applications, with their settings, live in /usr/src and the like.
_UNDER_PREFIX = """
    bin sbin lib lib32 lib64 libexec share include ssl pyvenv.cfg
""".split()
_SYSTEM = """
    /dev/random /dev/urandom /dev/zero /proc/cpuinfo /proc/meminfo /proc/stat
    /sys/devices/system/cpu /etc/ld.so.cache /etc/localtime /etc/timezone /etc/os-release
    /etc/debian_version /etc/mime.types /etc/protocols /etc/services /etc/fonts /etc/ssl/certs
    /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/pki/ca-trust
    /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/crypto-policies /etc/terminfo
    /proc/loadavg /proc/uptime /proc/vmstat /proc/cgroups /etc/maven/m2.conf /etc/maven/logging
    /etc/maven/toolchains.xml
""".split()
# Java's settings, but not its `management` folder, which can hold passwords.
_PATTERNS = ("/etc/java*/*.*", "/etc/java*/security", "/etc/java/*/*/conf/security")
_MAVEN_SETTINGS = "/etc/maven/settings.xml"  # Maven stops if it cannot read them
# Programs size their pools and caches by these.
_CGROUP_LIMITS = ("cpu.max", "cpu.cfs_*_us", "memory.max", "memory.limit_in_bytes")


@cache
def readable() -> tuple[str, ...]:
    prefixes = ("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix)
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in _UNDER_PREFIX]
    paths += [*_SYSTEM, f"/etc/python3.{sys.version_info.minor}", PACKAGE, *_library_folders()]
    paths += [path for pattern in (*_PATTERNS, *_cgroup_patterns()) for path in glob.glob(pattern)]
    paths += [_MAVEN_SETTINGS] if _holds_no_login(_MAVEN_SETTINGS) else []
    return outermost([os.path.realpath(path) for path in paths if os.path.exists(path)])


def is_library(path: str) -> bool:
    """Whether an entry of `sys.path` holds installed libraries, and not someone's project."""
    return os.path.basename(path) in ("site-packages", "dist-packages") or any(
        inside(path, folder) for folder in _library_folders()
    )


def outermost(paths: list[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split(os.sep)):
        if not kept or not inside(path, kept[-1]):
            kept.append(path)
    return tuple(kept)


def _holds_no_login(settings: str) -> bool:
    with suppress(OSError), open(settings, "rb") as file:
        text = re.sub(rb"(?s)<!--.*?-->", b"", file.read())
        return not re.search(rb"<(?:server|proxy|properties)\b|@", text)
    return False


def _cgroup_patterns() -> list[str]:
    """In a container, the top folder is the process's own group."""
    folders = {"/sys/fs/cgroup", "/sys/fs/cgroup/cpu", "/sys/fs/cgroup/memory"}
    with suppress(OSError), open("/proc/self/cgroup", "rb") as file:
        for line in os.fsdecode(file.read()).splitlines():
            _, controller, group = line.split(":", 2)
            folders.add(glob.escape(f"/sys/fs/cgroup/{controller}{group}"))
    return [os.path.join(folder, name) for folder in folders for name in _CGROUP_LIMITS]


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [os.path.join(sys.base_prefix, "DLLs"), site.getusersitepackages()]
    return tuple(os.path.realpath(folder) for folder in folders)
