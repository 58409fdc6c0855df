"""`veizik selftest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from veizik.cli import console
from veizik.site import Site
from veizik_base.files import user_path
from veizik_base.records import write_versioned
from veizik_base.report import format_size

_KINDS = {"software": " (in software)", "integrated": " (integrated)"}


def selftest(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Default: the smallest one on this machine."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            dir_okay=False,
            help="Where to write the record. Default: in veizik's own folder.",
        ),
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Check that the CPU and each GPU give right results, within the memory that was planned.

    It writes a JSON record with no personal data, and exits 1 if a device fails.

    Example: `veizik selftest --output selftest.json`
    """
    from veizik.engine.start import verified_model
    from veizik.guard.verify import ModelRequest
    from veizik.tools.measure import selftest as testing

    site = Site.locate()
    verified = verified_model(
        site, ModelRequest(model or testing.default_model(site), kind=None), console.REPORTER
    )
    record = testing.selftest(verified, console.REPORTER)
    if as_json:
        console.say_json({"format": testing.RECORD_FORMAT, **record})
    else:
        _show(record)
    path = user_path(output) if output else site.state / "selftest.json"
    write_versioned(path, testing.RECORD_FORMAT, record)
    console.note(f"The record is in {path}", "dim")
    if not record["passed"]:
        raise typer.Exit(1)


def _show(record: dict[str, Any]) -> None:
    headings = ("Device", "Result", "Difference", "Tokens/s", "Memory", "Planned")
    console.table([_cells(device) for device in record["devices"]], headings)
    console.say()
    console.say(f"Confined: {', '.join(record['sandbox']) or 'nothing'}.")
    for device in record["devices"]:
        if device["problems"]:
            console.say(f"{device['name']} failed: {'; '.join(device['problems'])}.", "red")
    if record["passed"]:
        console.say(f"Every device passed. The tolerance is {record['tolerance']}.", "green")


def _cells(device: dict[str, Any]) -> tuple[str, ...]:
    name = device["name"] + _KINDS.get(device["kind"], "")
    verdict = "passed" if device["passed"] else "failed"
    if device["tokens_per_second"] is None:
        return name, verdict, "", "", "", ""
    figures = f"{device['difference']:.3f}", f"{device['tokens_per_second']:.1f}"
    sizes = format_size(device["memory_bytes"]), format_size(device["planned_bytes"])
    return name, verdict, *figures, *sizes
