"""One machine's side of licensing. Importing this, `identity` or `records` is cheap."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from veizik_manifests.keys import PublicKey


def fetch_authority_key(url: str) -> PublicKey:
    from veizik_licensing.device.client import Client

    with Client(url) as client:
        return client.authority_key()


def read_authority_key(path: Path) -> PublicKey:
    from veizik_licensing import protocol

    return protocol.read_authority_key(path)
