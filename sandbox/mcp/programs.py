"""A local server's process."""

import os
from dataclasses import replace

from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import KernelBackend, ProcessBackend
from sandbox.isolation.backend import Program as Program
from sandbox.mcp.installation import Installation

_GIT_CONFIG = os.path.join(job.PACKAGE, "tools", "builtin", "gitconfig")


def Confined(found: Installation, grants: Grants, code: tuple[str, ...]) -> Program:
    env = {**found.env, "GIT_CONFIG_SYSTEM": _GIT_CONFIG, **grants.env}
    return KernelBackend().program(found.argv, replace(grants, env=env), code)


def Unconfined(found: Installation, grants: Grants) -> Program:
    return ProcessBackend().program(
        found.argv, replace(grants, env={**found.env, **grants.env}), ()
    )
