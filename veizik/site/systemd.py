"""Writes and removes the systemd timer that renews the system install's lease."""

import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import veizik
from veizik.site import Site
from veizik.site.client import running_client
from veizik.site.folders import SYSTEM_CONFIG, SYSTEM_FOLDER
from veizik.site.installed_client import find_client
from veizik_base.errors import UsageError, explaining
from veizik_base.files import write_atomically
from veizik_base.report import Reporter
from veizik_installer.store import CLIENT_PROGRAM

_UNITS = Path("/etc/systemd/system")
_SERVICE, _TIMER = _UNITS / "veizik-renew.service", _UNITS / "veizik-renew.timer"
_ENABLED = _UNITS / "timers.target.wants" / _TIMER.name
_TIMEOUT_SECONDS = 60
_RENEW = ["activate", "--refresh", "--system"]
_SERVICE_TEXT = """\
# `veizik install --system` replaces this file. Change it with `systemctl edit`.
[Unit]
Description=Renew this machine's veizik lease
Wants=network-online.target
After=network-online.target

[Service]
Type=oneshot
EnvironmentFile=-{environment}
ExecStart="{program}" {arguments}
TimeoutStartSec=10min
NoNewPrivileges=true
"""
_TIMER_TEXT = """\
# `veizik install --system` replaces this file. Change it with `systemctl edit`.
[Unit]
Description=Renew this machine's veizik lease every hour

[Timer]
OnCalendar=hourly
OnBootSec=1min
RandomizedDelaySec=10min
Persistent=true

[Install]
WantedBy=timers.target
"""


def lasting_command(site: Site) -> list[str]:
    """Return a command that runs veizik from any folder, and that still does after an update."""
    client, found = running_client(), find_client(site)
    if found and (client or site == Site.of_system()):
        return [str(found[1].command)]
    if client:
        return [str(client.path / CLIENT_PROGRAM)]
    return [sys.executable, "-P", "-m", "veizik"]  # -P keeps the working folder out of the imports.


def add_timer(reporter: Reporter) -> None:
    """Write and enable the units. Start the timer if systemd runs, and else say what to do."""
    program, *arguments = lasting_command(Site.of_system()) + _RENEW
    service = _SERVICE_TEXT.format(
        environment=SYSTEM_CONFIG / "environment",
        program=program.replace("%", "%%"),
        arguments=" ".join(arguments),
    )
    write_atomically(_SERVICE, service.encode(errors="surrogateescape"))
    write_atomically(_TIMER, _TIMER_TEXT.encode())
    # This is all that `systemctl enable` does, and it also works while an image is being built.
    with explaining(f"write {_ENABLED}"):
        _ENABLED.parent.mkdir(exist_ok=True)
        _ENABLED.unlink(missing_ok=True)
        _ENABLED.symlink_to(_TIMER)
    if not Path(program).is_relative_to(SYSTEM_FOLDER) and (folder := _changeable_by_others()):
        reporter.warn(
            f"Root will run the code in {folder} every hour, and another account can change it. "
            "Install veizik in a folder that only root can write to, such as /opt/veizik."
        )
    if _is_running():
        _systemctl(reporter, "daemon-reload")
        _systemctl(reporter, "start", _TIMER.name)
    else:
        reporter.note(
            f"systemd is not running, so {_TIMER.name} starts at the next boot. On a machine with "
            f"no systemd, have cron run this as root every hour: "
            f"{shlex.join([program, *arguments])}"
        )


def remove_timer(reporter: Reporter) -> None:
    if running := _is_running() and _TIMER.exists():
        _systemctl(reporter, "stop", _TIMER.name, _SERVICE.name)
    for path in (_ENABLED, _TIMER, _SERVICE):
        with explaining(f"remove {path}"):
            path.unlink(missing_ok=True)
    if running:
        _systemctl(reporter, "daemon-reload")


def timer_is_enabled() -> bool:
    return _ENABLED.exists() and _SERVICE.exists()


def _is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


def _changeable_by_others() -> Path | None:
    for folder in (Path(sys.prefix), Path(veizik.__file__).parent):
        status = folder.stat()
        if status.st_uid != 0 or status.st_mode & 0o002:
            return folder
    return None


def _systemctl(reporter: Reporter, *arguments: str) -> None:
    command = ["systemctl", *arguments]
    try:
        subprocess.run(command, check=True, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        reporter.warn(f"`{shlex.join(command)}` failed. Run it by hand to see why.")


def systemd_unit(description: str, command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Return a user unit that runs `command`, and starts it again after a failure that may pass."""
    words = " ".join(_quoted(word).replace("$", "$$") for word in command[1:])
    variables = [f"Environment={_quoted(f'{name}={text}')}" for name, text in environment.items()]
    return "\n".join(
        (
            "[Unit]",
            f"Description={description}",
            "",
            "[Service]",
            "Type=exec",
            f"ExecStart={_quoted(command[0])} {words}",
            *variables,
            "# Only veizik gets SIGTERM, so that its engines can finish the open requests.",
            "KillMode=mixed",
            "TimeoutStopSec=330",
            "# The server outlives an engine that is killed for want of memory.",
            "OOMPolicy=continue",
            "Restart=on-failure",
            "RestartSec=10",
            "RestartPreventExitStatus=2 3 4",
            "",
            "[Install]",
            "WantedBy=default.target",
        )
    )


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise UsageError(f"A systemd unit can't hold {word!r}.", "Use only printable characters.")
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%"))
