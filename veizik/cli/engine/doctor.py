"""The commands `doctor` and `verify`."""

import textwrap
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from veizik.cli import console
from veizik.cli.shared.system import SystemFlag, site_to_read

_STYLES = {"pass": "green", "warning": "yellow", "failure": "red"}
_NAME_WIDTH = 20


def doctor(
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="Also write a file for support, with no secret and no prompt in it.",
        ),
    ] = None,
    system: SystemFlag = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Check the install, the licence and this machine, and say how to mend what is wrong.

    It changes nothing, and exits 1 if any check fails.

    Example: `veizik doctor`
    """
    from veizik.tools.doctor.examine import examine

    site, checks = site_to_read(system), []
    with console.apart_from(report) if report else nullcontext():
        for check in examine(site):
            remedy = console.advice(check.remedy)
            checks.append(asdict(check) | {"remedy": remedy})
            if not as_json:
                lines = "\n".join(filter(None, (check.detail, remedy)))
                text = textwrap.indent(lines, " " * (9 + _NAME_WIDTH)).lstrip()
                mark, style = f"{check.verdict:9}", _STYLES[check.verdict]
                console.say_marked(mark, style, f"{check.name:{_NAME_WIDTH}}{text}")
        if as_json:
            console.say_json(checks)
    if report:
        from veizik.tools.doctor.report import write_report

        write_report(site, checks, report)
        console.note(f"Wrote {report}. You can read it before you send it to support.")
    if any(check["verdict"] == "failure" for check in checks):
        raise typer.Exit(1)


def verify(system: SystemFlag = False, as_json: console.JsonFlag = False) -> None:
    """Check the client, the engine and all weights by SHA-256, and list every problem.

    Example: `veizik verify`
    """
    from veizik.tools.doctor.verify import verify_all

    result = verify_all(site_to_read(system), console.REPORTER)
    installed, damage, faults = result.installed, result.engine_error, result.faults
    client = result.client
    if as_json:
        engine = {"path": installed.path, "ok": not damage, "problem": damage and damage.message}
        weights = [asdict(it) | {"remedy": console.advice(it.remedy)} for it in result.weights]
        error = client.error if client else None
        own = client and {
            "path": client.installed.path,
            "ok": not error,
            "problem": error and error.message,
        }
        ok = not (error or damage or faults)
        console.say_json({"ok": ok, "client": own, "engine": engine, "weights": weights})
    else:
        if client and not client.error:
            version = client.installed.pack.version
            console.say(f"client {version}: all {client.files} files are as signed")
        if not damage:
            files = result.engine_files
            console.say(f"engine {installed.pack.version}: all {files} files are as signed")
        else:
            console.note("The publisher's models can't be checked until the engine is repaired.")
        for key in dict.fromkeys(finding.model for finding in result.weights):
            if not any(fault.model == key for fault in faults):
                console.say(f"{key}: all weights are as pinned")
    result.raise_if_failed()
