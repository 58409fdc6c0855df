"""The `version` command."""

from veizik import __version__
from veizik.cli import console
from veizik.site import Site
from veizik.site.client import running_client
from veizik_installer.store import Store


def version(as_json: console.JsonFlag = False) -> None:
    """Show the versions of veizik, of the client and of the installed engine.

    Example: `veizik version --json`
    """
    installed, client = Store(Site.locate().data).installed(), running_client()
    if as_json:
        console.say_json(
            {
                "version": __version__,
                "backend": installed and installed.pack.backend,
                "engine_version": installed and installed.pack.version,
                "engine_path": installed and str(installed.path),
                "client_version": client and client.version,
                "client_path": client and str(client.path),
            }
        )
        return
    console.say(f"veizik {__version__}")
    if client:
        console.say(f"client {client.version} in {client.path}")
    if installed:
        console.say(
            f"engine {installed.pack.version} ({installed.pack.backend}) in {installed.path}"
        )
    else:
        console.say("no engine installed")
