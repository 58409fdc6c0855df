"""Times a new customer's way from `install.sh` to a private model's first answer, with no Python.

    debootstrap --variant=minbase bookworm ROOT && sudo python benchmarks/one_line.py ROOT

Each round is a new account's home in that root. The release is a folder and the licence service is
on this machine, so the time leaves out the network. The model is SmolLM2, with its real weights.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import argument_parser, smollm2, spread

from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from veizik_base.report import format_size

TARGET_SECONDS = 15
_ENTER = (
    'mount --rbind /dev "$0/dev" && mount --rbind /sys "$0/sys" && mount -t proc proc "$0/proc"'
)
_ENTER += ' && exec chroot --userspec=nobody:nogroup "$0" /usr/bin/env -i "$@"'


def publish(vendor, scratch, service, model, release):
    """Release an engine, a client and a private model, and return the size of the client."""
    state, version = ("--state", scratch / "publisher"), ("--version", "1.0.0")
    vendor("publish", "init", *state, "--licence-service", service.url)
    vendor("publish", "pack", *state, *version, timeout=3600)
    client = vendor("publish", "client", *state, *version, "--json", timeout=3600).json()
    vendor("publish", "model", "add", "acme", model, *state, *version)
    vendor("publish", "release", *state, "--to", release, "--weights-to", scratch / "weights")
    return client["size"]


def first_answer(root, inside, key):
    """Return the seconds of each step, for an account that is not root."""
    home = Path(tempfile.mkdtemp(dir=inside))
    shutil.chown(home, "nobody")
    seen = Path("/", home.relative_to(root))
    env = [f"HOME={seen}", f"PATH={seen}/.local/bin:/usr/bin:/bin", f"KEY={key}"]
    steps = {
        "install.sh": f"sh {seen.parent}/release/install.sh",
        "install": 'veizik install acme --key "$KEY" --password-stdin',
        "run": 'veizik run acme "The capital of France is" --tokens 8',
    }
    seconds = {}
    for name, line in steps.items():
        command = ["unshare", "--mount", "sh", "-c", _ENTER, root, *env, "sh", "-c", line]
        start = time.perf_counter()
        done = subprocess.run(command, input=PASSWORD, capture_output=True, text=True)
        seconds[name] = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
    assert "Paris" in done.stdout
    return seconds | {"in all": sum(seconds.values())}


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--model", type=Path, help="default: convert SmolLM2, with your install")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    root = options.root.resolve()
    if list(root.glob("usr/bin/python*")):
        sys.exit(f"{root} has a Python.")
    with (
        tempfile.TemporaryDirectory() as outside,
        tempfile.TemporaryDirectory(dir=root / "srv") as inside,
    ):
        scratch, inside = Path(outside), Path(inside)
        inside.chmod(0o755)
        vendor, licences = Cli(scratch / "vendor"), ("--state", scratch / "service")
        model = options.model or smollm2(scratch, "q8_0")
        vendor("licensing", "init", *licences)
        with daemon_process(scratch / "service", "--weights", scratch / "weights") as service:
            size = publish(vendor, scratch, service, model, inside / "release")
            terms = ("--owner", "Jo", "--models", "acme", "--seats", options.rounds, "--json")
            issued = vendor(
                "licensing", "issue", *licences, *terms, "--password-stdin", stdin=PASSWORD
            )
            rounds = [
                first_answer(root, inside, issued.json()["key"]) for _ in range(options.rounds)
            ]
    print(f"The client is {format_size(size)}. Seconds, with a target of {TARGET_SECONDS} in all:")
    for step in rounds[0]:
        print(f"  {step}: {spread([seconds[step] for seconds in rounds], 1)}")


if __name__ == "__main__":
    main()
