"""The files that every tool may read: the interpreter, and the system's programs and libraries."""

import os
import site
import sys
import sysconfig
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
    /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/crypto-policies
""".split()


@cache
def readable() -> tuple[str, ...]:
    prefixes = ("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix)
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in _UNDER_PREFIX]
    paths += [*_SYSTEM, f"/etc/python3.{sys.version_info.minor}", PACKAGE, *_library_folders()]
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


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [os.path.join(sys.base_prefix, "DLLs"), site.getusersitepackages()]
    return tuple(os.path.realpath(folder) for folder in folders)
