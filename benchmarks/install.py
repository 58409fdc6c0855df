"""Installs a 1 GB pack from loopback, against `curl`, `sha256sum` and `tar` in turn, in one run.

    python benchmarks/install.py [--megabytes 1000] [--rounds 3]

The target is at most 1.2 times as long, in under 150 MB. The pack is random bytes, which don't
compress, in files of several sizes. veizik's time is of the whole command, and includes waiting
until the files are on the disk; the tools do not wait, so a last row adds `sync` to them. It needs
curl, tar, zstd, and three times the pack's size in TMPDIR.
"""

import os
import shutil
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import argument_parser, in_turns, ratio, spread, time_and_memory

from tests.support.cli import EXECUTABLE
from veizik.cli.console import table
from veizik_base.platform.machine import platform_name
from veizik_base.report import format_size

_SHARES = (0.5, 0.25, 0.15, *[0.002] * 50)
_TOOLS = """
curl --silent --fail --remote-name "$1/$2" --remote-name "$1/SHA256SUMS"
sha256sum --quiet --check SHA256SUMS
tar --zstd --extract --file "$2"
"""


def release(folder, megabytes):
    """Return the root's digest and the pack's name."""
    from veizik_installer.publish import Publisher
    from veizik_manifests.keys import PrivateKey, PublicKey
    from veizik_manifests.manifest import PackId, Requirements

    (staged := folder / "staged").mkdir()
    for number, share in enumerate(_SHARES):
        with (staged / f"lib{number}.so").open("wb") as file:
            for _ in range(100):
                file.write(os.urandom(int(share * megabytes * 1e4)))
    publisher, pack = (
        Publisher(folder / "state"),
        PackId("qwen", "cpu", "1.0.0", platform_name()),
    )
    publisher.init("https://licence.example.com", PublicKey.of(PrivateKey.generate()))
    publisher.pack(staged, pack, "random bytes", Requirements())
    shutil.rmtree(staged)
    publisher.release(folder / "release")
    publisher.packs.path(pack).unlink()
    return publisher.root_sha256, pack.file_name


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        """From the kernel's cache, so that the server takes little of the cores."""
        self.connection.sendfile(source)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def timed(command, folder, peaks):
    folder.mkdir()
    env = {**os.environ, "VEIZIK_HOME": str(folder), "no_proxy": "127.0.0.1"}
    seconds, peak = time_and_memory(command, cwd=folder, env=env)
    peaks.append(peak)
    shutil.rmtree(folder)
    return seconds


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # Made by another process, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            root, pack = pool.submit(release, scratch, options.megabytes).result()
        with serving(scratch / "release") as url:
            commands = {
                "veizik install": [EXECUTABLE, "install", "--source", url, "--root-sha256", root],
                "curl, sha256sum, tar": ["sh", "-ec", _TOOLS, "sh", url, pack],
                "the same, then sync": ["sh", "-ec", f"{_TOOLS}sync lib*", "sh", url, pack],
            }
            peaks = {name: [] for name in commands}
            seconds = in_turns(
                {
                    name: partial(timed, command, scratch / "work", peaks[name])
                    for name, command in commands.items()
                },
                options.rounds,
            )
    ours = seconds["veizik install"]
    table(
        [
            (name, spread(values, 2), f"{ratio(ours, values):.2f}", format_size(max(peaks[name])))
            for name, values in seconds.items()
        ],
        (f"{options.megabytes} MB PACK", "SECONDS", "VEIZIK / THIS", "PEAK MEMORY"),
    )
    quick = ratio(ours, seconds["curl, sha256sum, tar"]) <= 1.2
    print("Target met." if quick and max(peaks["veizik install"]) < 150e6 else "Target missed.")


if __name__ == "__main__":
    main()
