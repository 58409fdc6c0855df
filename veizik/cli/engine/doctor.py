"""The `doctor` command."""

import textwrap
from dataclasses import asdict

import typer

from veizik.cli import console
from veizik.cli.shared.system import SystemFlag, site_to_read

_STYLES = {"pass": "green", "warning": "yellow", "failure": "red"}
_NAME_WIDTH = 20


def doctor(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Check the install, the licence and this machine, and say how to mend what is wrong.

    It changes nothing, and exits 1 if any check fails.

    Example: `veizik doctor`
    """
    from veizik.tools.doctor.examine import examine

    checks = []
    for check in examine(site_to_read(system)):
        checks.append(check)
        if not as_json:
            lines = "\n".join(filter(None, (check.detail, console.advice(check.remedy))))
            text = textwrap.indent(lines, " " * (9 + _NAME_WIDTH)).lstrip()
            console.say_marked(
                f"{check.verdict:9}", _STYLES[check.verdict], f"{check.name:{_NAME_WIDTH}}{text}"
            )
    if as_json:
        console.say_json([asdict(check) for check in checks])
    if any(check.verdict == "failure" for check in checks):
        raise typer.Exit(1)
