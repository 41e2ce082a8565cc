"""`sandbox doctor`."""

import typer

from sandbox.cli.common import FAILED, IsolationOption, JsonOption, say, say_json


def doctor(isolation: IsolationOption = None, as_json: JsonOption = False) -> None:
    """Try each protection and each kind of grant for real, and say which hold here."""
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
        say_json({"system": system, "isolation": mode, "obstacle": obstacle, **findings._asdict()})
    else:
        say(system)
        if obstacle:
            say(f"{obstacle} {machine.WAY_OUT}")
        say(f"\nWith `isolation: {mode}`:")
        for protection, enforced in findings.enforced.items():
            say(f"  {'enforced' if enforced else 'NOT ENFORCED':14}{protection}")
        for grant, works in findings.works.items():
            say(f"  {'works' if works else 'DOES NOT WORK':14}{grant}")
    is_confined = not obstacle and all(findings.enforced.values())
    if not all(findings.works.values()) or not (is_confined or isolation == "process"):
        raise typer.Exit(FAILED)
