"""Reads a pack's product, back end, version and archive for the commands that share them."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from veizik_base.errors import UsageError
from veizik_installer.store import CHANNEL
from veizik_manifests.manifest import VERSION

Backend = Literal["cpu", "vulkan", "cuda"]
ArchiveFile = Annotated[
    Path | None,
    typer.Option(
        "--archive",
        metavar="FILE",
        readable=False,
        help="Use this build of llama.cpp, laid out as its releases are.",
    ),
]
ArchiveDigest = Annotated[
    str | None, typer.Option("--archive-sha256", metavar="HEX", help="That archive's digest.")
]


def read_channel(text: str) -> str:
    channel = text.strip().lower()
    if not CHANNEL.fullmatch(channel):
        raise UsageError(
            f"{text[:40]!r} can't be a channel's name.",
            "Use up to 32 letters, digits and dashes, and start with a letter, as in beta.",
        )
    return channel


def read_version(text: str) -> str:
    version = text.strip().removeprefix("v")
    if not VERSION.fullmatch(version):
        raise UsageError(f"{text[:40]!r} is not a version.", "Write three numbers, as in 1.2.0.")
    return version
