"""The `bundle` command."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from veizik.cli import console
from veizik.cli.shared.options import ModeOption, model_names
from veizik.cli.shared.packs import Backend, read_version
from veizik.model.modes import find_mode
from veizik.own_publisher import refresh_own_publisher
from veizik.site import EMBEDDED_SERVICE, Site
from veizik_base.errors import UsageError
from veizik_base.files import user_path
from veizik_base.platform.layouts import HERE
from veizik_base.platform.machine import platform_name
from veizik_base.report import format_size
from veizik_base.times import iso_time, show_time
from veizik_installer.addresses import base_url
from veizik_installer.store import STABLE

if TYPE_CHECKING:
    from veizik.tools.bundle.folder import Bundle


def bundle(
    output: Annotated[
        Path, typer.Option(metavar="FOLDER", readable=False, help="A new folder, or a bundle.")
    ],
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="Models to add to the folder.", autocompletion=model_names
        ),
    ] = None,
    mode: ModeOption = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="cpu|vulkan|cuda", help="Take only these engines. Default: all."),
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="Default: the newest, or the held one.")
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where you serve the folder, for its install script."),
    ] = None,
    python: Annotated[str | None, typer.Option(hidden=True)] = None,
    no_wheels: Annotated[bool, typer.Option("--no-wheels", hidden=True)] = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Write one folder from which a machine with no network installs veizik, an engine and models.

    It copies from this machine's source. Run it again to resume, to add a model, or to refresh the
    signed metadata: it fetches only what the folder lacks.

    Example: `veizik bundle qwen35_4b --output /media/drive/veizik`
    """
    from veizik.tools.bundle.folder import Request, write_bundle

    if mode is not None and not models:
        raise UsageError("--mode needs a model.", "Name the models that it is for.")
    if unknown := sorted({*(backend or ())} - {*get_args(Backend)}):
        raise UsageError(f"There is no back end {unknown[0][:40]!r}.", "Use cpu, vulkan or cuda.")
    if python is not None:
        console.warn("--python has no effect: a bundle's client brings its own Python.")
    request = Request(
        models=models or (),
        mode=None if mode is None else find_mode(mode),
        backends=list(dict.fromkeys(backend or ())),
        version=None if version is None else read_version(version),
        mirror=mirror and base_url(mirror, "a mirror"),
    )
    site, folder = Site.locate(), user_path(output)
    refresh_own_publisher(site, console.REPORTER)
    made = write_bundle(site, folder, request, console.REPORTER)
    if not (made.script_sha256 or no_wheels):
        console.warn(
            f"The source has no stable client for {platform_name()}, so the bundle can't install "
            "veizik itself. Ask the publisher to release a client, or carry veizik across with "
            "`pip wheel` and install it there with `pip install --no-index`."
        )
    if (folder / "wheels").is_dir():
        console.note(f"{folder / 'wheels'} is no part of the bundle, and is not kept up to date.")
    if made.licence_service == EMBEDDED_SERVICE:
        console.warn(
            "This engine is self-signed, so only this machine can answer a request for a lease: "
            f"`veizik licensing offline --state {shlex.quote(str(site.embedded_licensing))}`."
        )
    if as_json:
        console.say_json(_as_json(made, folder))
    else:
        _report(made, folder)


def _as_json(made: Bundle, folder: Path) -> dict[str, object]:
    return {
        "path": str(folder),
        "root_sha256": made.record.root_sha256,
        "engines": [
            {"engine_version": it.pack.version, "backend": it.pack.backend} for it in made.engines
        ],
        "models": [{"key": it.key, "mode": it.mode or None} for it in made.record.models],
        "client_version": made.clients[0].pack.version if made.clients else None,
        "script_sha256": made.script_sha256,
        "python": None,
        "expires_at": iso_time(made.expires_at),
        "bytes": made.size,
        "added_bytes": made.added_bytes,
    }


def _report(made: Bundle, folder: Path) -> None:
    record = made.record
    engines = (f"{it.pack.version} ({it.pack.backend})" for it in made.engines)
    models = (f"{it.key} ({it.mode})" if it.mode else it.key for it in record.models)
    console.table(
        [
            ("Bundle", f"{folder} ({format_size(made.size)})"),
            ("Engines", ", ".join(engines)),
            ("Models", ", ".join(models) or "none"),
            ("Client", ", ".join(it.pack.version for it in made.clients) or "none"),
            ("Install by", show_time(made.expires_at)),
        ]
    )
    console.say("\nIn that folder on the other machine, run:")
    for line in _commands(made):
        console.say(f"  {line}")
    pinned = ["--version", made.version] if made.version else []
    again = shlex.join(["veizik", "bundle", "--output", str(folder), *pinned])
    console.note(
        f"\nIts signed metadata expires then, but what is installed keeps running. `{again}` "
        "refreshes it, and fetches only what has changed."
    )


def _commands(made: Bundle) -> list[str]:
    record, lines = made.record, []
    if made.script_sha256:
        lines.append(HERE.run_checked.format(sha256=made.script_sha256))
        install = "veizik install"
    else:
        install = f"veizik install --source . --root-sha256 {record.root_sha256}"
    if made.channel != STABLE:
        install += f" --channel {made.channel}"
    if made.version:
        install += f" --version {made.version}"
    if record.backends:
        install += f" --backend {record.backends[0]}"
    lines += [
        install,
        "veizik activate --offline-request ~/request.json",
        "veizik activate --offline-lease ~/lease.json  # the answer to that request",
    ]
    for model in record.models:
        mode = f" --mode {model.mode}" if model.mode else ""
        lines.append(f"veizik pull {model.key}{mode} --from .")
    return lines
