"""Follows the vendor's pages about selling, with their own commands."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support.daemon import Owner
from tests.support.needs import unavailable
from veizik_base.times import DAY, iso_time
from veizik_licensing.daemon.service import initialise

DOCS = Path(__file__).parents[2] / "docs/vendor"


def commands(page):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", (DOCS / page).read_text()))
    lines = re.split(r"\n(?=\S)", blocks.replace("\\\n", ""))
    return list(map(shlex.split, lines))


def test_the_pages_from_plans_to_events(simple, cli, tmp_path):
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    initialise(simple.state, public_url=simple.url)
    printed, replies = [], []
    for program, *words in commands("licences.md") + commands("shop.md"):
        words = [it.replace("/var/lib/veizik", str(simple.state)) for it in words]
        if program == "veizik":
            printed.append(cli(*words).out)
            continue
        (tmp_path / "authorization.txt").write_text(f"Authorization: Bearer {printed[-1]}")
        words = [it.replace("https://licences.example.com", simple.url) for it in words]
        curl = [program, "--fail-with-body", "--noproxy", "*", *words]
        replies.append(json.loads(subprocess.check_output(curl, cwd=tmp_path, timeout=30)))
    *_, plans, moved, found, shown, link, _ = printed
    assert f"```text\n{plans}```" in (DOCS / "licences.md").read_text()
    assert "pro" in moved and "Example Ltd" in found and "it@example.com" in shown
    assert link.startswith(simple.url)
    subscribed, sold, renewed, feed = replies
    assert subscribed["key"] and subscribed["enrolment_token"]
    assert (sold["models"], sold["unknown_models"]) == (["qwen35_2b"], [])
    assert renewed["expires_at"] == iso_time(simple.clock.now + 60 * DAY)
    assert feed["events"][-1]["reference"] == "order-1042"


def test_a_vendor_sells_renews_and_rescues_a_licence_by_hand(simple, cli):
    def vendor(line, **options):
        return cli("licensing", *line.split(), "--state", simple.state, **options)

    def choose(link, password):
        token = link.strip().removeprefix(f"{simple.url}/set-password#token=")
        Owner(simple.url).post("/set-password", token=token, new=password, again=password)

    initialise(simple.state, public_url=simple.url)
    vendor("plan set team --seats 2 --devices-need-password")
    plan = vendor("plan set team --expires 30d --json").json()
    assert (plan["seats"], plan["duration"], plan["devices_need_password"]) == (2, "30d", True)
    order = "issue --owner Acme --plan team --reference A1 --password-link"
    key, link = vendor(order).out.split()
    assert "already has that reference" in vendor(order, code=2).err
    choose(link, "the first password")
    simple.machine().activate(key, "the first password")

    vendor("renew A1 --for 335d")
    assert vendor("list --expiring 364d --json").json() == []
    assert "need the password" in vendor("show A1").out
    assert "need the password" not in vendor("amend A1 --no-devices-need-password").out

    rescued = vendor("reset-password A1 --password-link --disconnect")
    assert "Disconnected 1 device" in rescued.err
    choose(rescued.out, "the second password")
    simple.machine().activate(vendor("replace-key A1").out, "the second password")
