"""`sandbox doctor`."""

import typer

from sandbox.cli.common import FAILED, IsolationOption, JsonOption, say, say_json


def doctor(isolation: IsolationOption = None, as_json: JsonOption = False) -> None:
    """Try each protection for real, and say which ones this machine enforces."""
    import platform

    from sandbox.errors import IsolationError
    from sandbox.isolation import machine
    from sandbox.onboarding.probes import probe

    obstacle = machine.obstacle()
    mode = "process" if obstacle else str(isolation or "kernel")
    try:
        findings = probe(mode)
    except IsolationError as error:
        obstacle, mode, findings = str(error), "process", probe("process")
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    if not obstacle:
        system += f", Landlock ABI {machine.landlock_version()}"

    if as_json:
        enforced = {finding.protection: finding.enforced for finding in findings}
        say_json({"system": system, "isolation": mode, "obstacle": obstacle, "enforced": enforced})
    else:
        say(system)
        if obstacle:
            say(f"{obstacle} {machine.WAY_OUT}")
        say(f"\nWith `isolation: {mode}`:")
        for finding in findings:
            say(f"  {'enforced' if finding.enforced else 'NOT ENFORCED':14}{finding.protection}")
    if isolation != "process" and (obstacle or not all(f.enforced for f in findings)):
        raise typer.Exit(FAILED)
