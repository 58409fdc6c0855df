"""Pulls a 2 GB private model from the licence service, against `curl` plus hashing, in one run.

    python benchmarks/private_pull.py [--shape qwen35_2b] [--s3] [--rounds 3]

The targets are at most 1.2 times as long, in under 150 MB on both sides, without slowing renewals.
The model has a true shape and random weights. veizik's time is of the whole command, and includes
waiting until the file is on the disk, which curl does not do. curl is handed its address, and
`openssl sha256` then hashes the file. Renewals are timed on an idle service, and then while ten
downloads run at 10 MB a second each, which fills a gigabit link, and while four run as fast as they
can. It needs curl, openssl, and four times the model's size in TMPDIR. With --s3 the bytes come
from SeaweedFS, which must be on the PATH.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import argument_parser, in_turns, ratio, spread

from veizik.cli.console import table
from veizik_base.report import format_size

KEY, VERSION = "acme", "1.0.0"
_TOOLS = 'curl --silent --fail --config "$1" --output "$2" && openssl sha256 "$2"'
_LOADS = {"no download": (0, "0"), "10 at 10 MB a second": (10, "10M"), "4 at full speed": (4, "0")}
_RENEWALS = 200
# A child's peak memory starts at its parent's, so a small process starts the measured ones.
_MEASURE = "import sys, harness; print(*harness.time_and_memory(sys.argv[1:]))"


@contextmanager
def shop(scratch, shape, s3):
    """Publish the model. Yield the service's process, an activated customer, and the digest."""
    from tests.support.cli import Cli
    from tests.support.daemon import PASSWORD, daemon_process
    from veizik_manifests.digests import digest_file

    vendor, customer = Cli(scratch / "vendor"), Cli(scratch / "customer")
    licences, publisher = ("--state", scratch / "service"), ("--state", scratch / "publisher")
    weights, model = s3.new_location() if s3 else scratch / "weights", scratch / "model.gguf"
    writer = Path(__file__).with_name("random_weights.py")
    subprocess.run([sys.executable, writer, shape, model, "--type", "q8_0"], check=True)
    digest = digest_file(model).sha256
    vendor("licensing", "init", *licences)
    with daemon_process(scratch / "service", "--weights", weights) as service:
        made = vendor("publish", "init", *publisher, "--licence-service", service.url, "--json")
        vendor("publish", "pack", *publisher, "--version", VERSION, timeout=3600)
        vendor("publish", "model", "add", KEY, model, *publisher, "--version", VERSION)
        model.unlink()
        vendor("publish", "release", *publisher, "--to", scratch / "out", "--weights-to", weights)
        shutil.rmtree(scratch / "publisher")
        terms = ("--owner", "Owner", "--models", KEY, "--password-stdin", "--json")
        key = vendor("licensing", "issue", *licences, *terms, stdin=PASSWORD).json()["key"]
        customer(
            "install", "--source", scratch / "out", "--root-sha256", made.json()["root_sha256"]
        )
        customer(
            "activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD
        )
        yield service, customer, digest


def write_address(licensee, digest, config):
    """Write a fresh address to a config file for curl, which keeps it off the command line."""
    wanted = {"model": KEY, "version": VERSION, "sha256": digest}
    with licensee.connect() as client:
        url = client.download_address(licensee.device().require_key(), wanted)
    config.write_text(f'url = "{url}"\nnoproxy = "127.0.0.1"\n')


def measured(command, env):
    here = Path(__file__).parent
    line = subprocess.check_output([sys.executable, "-c", _MEASURE, *command], env=env, cwd=here)
    return tuple(map(float, line.split()))


def renewal_times(licensee, config, downloads, rate):
    """Return the seconds of each renewal, while `downloads` curls fetch the file over and over."""
    curl = ["curl", "--silent", "--fail", "--fail-early", "--limit-rate", rate]
    curl += ["--config", config] * 100
    with ExitStack() as stack:
        running = []
        for _ in range(downloads):
            running.append(stack.enter_context(subprocess.Popen(curl, stdout=subprocess.DEVNULL)))
            stack.callback(running[-1].kill)
        time.sleep(1)
        key, seconds = licensee.device().require_key(), []
        for _ in range(_RENEWALS):
            with licensee.connect() as client:
                start = time.perf_counter()
                client.call("POST", "/v1/lease", key, json={})
                seconds.append(time.perf_counter() - start)
        if any(process.poll() is not None for process in running):
            sys.exit("A download ended before the renewals did.")
    return seconds


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def measure(scratch, options, s3):
    from veizik.device.licensee import Licensee

    with shop(scratch, options.shape, s3) as (service, customer, digest):
        licensee, config = Licensee.current(customer.home), scratch / "curl.config"

        def ours():
            result = measured([customer.program, "pull", KEY], customer.env)
            customer("remove", KEY)
            return result

        def tools():
            write_address(licensee, digest, config)
            result = measured(["sh", "-c", _TOOLS, "sh", config, scratch / "copy"], customer.env)
            (scratch / "copy").unlink()
            return result

        pulls = in_turns({"veizik pull": ours, "curl, openssl sha256": tools}, options.rounds)
        renewals = {}
        for name, load in _LOADS.items():
            write_address(licensee, digest, config)
            renewals[name] = renewal_times(licensee, config, *load)
        return pulls, renewals, peak_memory(service)


def report(pulls, renewals, service_peak):
    seconds = {name: [each[0] for each in runs] for name, runs in pulls.items()}
    peaks = {name: max(each[1] for each in runs) for name, runs in pulls.items()}
    ours, theirs = seconds.values()
    rows = [
        (name, spread(values, 2), f"{ratio(ours, values):.2f}", format_size(peaks[name]))
        for name, values in seconds.items()
    ]
    rows.append(("the licence service", "", "", format_size(service_peak)))
    table(rows, ("RANDOM WEIGHTS", "SECONDS", "VEIZIK / THIS", "PEAK MEMORY"))
    idle, rows = statistics.median(renewals["no download"]), []
    for name, values in renewals.items():
        middle, p99 = statistics.median(values), statistics.quantiles(values, n=100)[-1]
        rows.append(
            (name, f"{middle * 1000:.1f} ms", f"{p99 * 1000:.1f} ms", f"{middle / idle:.2f}")
        )
    table(rows, ("A RENEWAL, WITH", "MEDIAN", "99TH PERCENTILE", "AGAINST IDLE"))
    met = ratio(ours, theirs) <= 1.2 and max(peaks["veizik pull"], service_peak) < 150e6
    print(f"The targets for time and memory are {'met' if met else 'missed'}.")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", default="qwen35_2b", help="the catalogue model to imitate")
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch, s3 = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if options.s3:
            from tests.support.s3 import running

            (scratch / "s3").mkdir()
            s3 = stack.enter_context(running(scratch / "s3"))
            os.environ.update(s3.env)
        report(*measure(scratch, options, s3))


if __name__ == "__main__":
    main()
