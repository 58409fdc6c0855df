"""Activates this device by the owner's approval in a browser."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from veizik.cli import console

if TYPE_CHECKING:
    from veizik.device.licensee import Licensee
    from veizik_licensing.device.activation import Device
    from veizik_licensing.device.keystore import Place
    from veizik_licensing.standing import Standing


def activate_in_browser(
    licensee: Licensee, device: Device, place: Place | None, *, browse: bool
) -> Standing:
    def show(link: str, code: str) -> None:
        console.note(f"Open this address:  {link}", "bold")
        console.note(f"Your code is:       {code}", "bold")
        if licensee.self_signed:
            console.note(f"The key and password are in {licensee.site.embedded_credentials}.")
        if browse and _open_browser(link):
            console.note("Opening it in your browser.")
        console.note("Waiting for approval. Ctrl-C stops.", "dim")

    with licensee.connect() as client:
        return device.activate_by_approval(client, show, place)


def _open_browser(link: str) -> bool:
    """Open `link` if there is a display, and return whether a browser was started."""
    from veizik_base.platform.processes import start_detached

    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not (display or sys.platform == "darwin") or not link.startswith(("https://", "http://")):
        return False
    # Without TERM, Python picks no text browser.
    environment = {name: value for name, value in os.environ.items() if name != "TERM"}
    try:
        start_detached([sys.executable, "-I", "-m", "webbrowser", "-t", link], environment)
    except (OSError, ValueError):
        return False
    return True
