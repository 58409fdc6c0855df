"""Today's code opens everything that a release stored, and goes on using it."""

import json
from operator import itemgetter

import pytest

from tests.cli.chat.terminal import CTRL_D, UP, Terminal
from tests.promises import tour
from tests.promises.compare import lost_values
from tests.promises.site import BUILD_SECONDS, Site
from tests.promises.tour import ACTIVATE, ENROL, HELLO, HELLO_IMPORTED, INSTALL, MODEL, PACK, STORY
from tests.support import machines, tiny_qwen
from tests.support.daemon import PASSWORD, Owner, words
from tests.support.released import RELEASED, TODAY

pytestmark = pytest.mark.timeout(BUILD_SECONDS)
USE_FROM_PYTHON = """\
import json, veizik
print(json.dumps(veizik.load("mine")("Hello", max_tokens=4)["usage"]["completion_tokens"]))
"""
# `tune` stores only what proves quicker, which no test can count on. So a release's search is
# replaced. The release is frozen, and no name of today's code is used.
TUNE_WITH_A_GAIN = """\
import dataclasses, runpy
from veizik.measure.search import Outcome, Search

Search.run = lambda _, usual, __: Outcome("quicker", dataclasses.replace(usual, micro_batch=96), 2)
runpy.run_module("veizik")
"""


def short(commit):
    return commit[:7]


with_a_fleet = pytest.mark.parametrize("released", RELEASED[1:], indirect=True, ids=short)


@pytest.fixture(params=RELEASED, ids=short)
def released(request, exported):
    return exported(request.param)


@pytest.fixture
def site(site_of, released):
    return site_of(released)


@pytest.fixture
def vendor(site):
    return site.user("vendor", TODAY)


@pytest.fixture
def office(site):
    return site.user("office", TODAY)


@pytest.fixture
def customer(site):
    return site.user("customer", TODAY)


@pytest.fixture(params=["sqlite", "postgresql"])
def database_option(request):
    if request.param == "sqlite":
        return ""
    return f"--database {request.getfixturevalue('postgres_server').new_database()}"


def assert_reports_as_before(user, *lines):
    for line in lines:
        before, after = user.reports[line], user.json(line)
        if line == "version":
            after["version"] = before["version"]  # An upgrade changes this value alone.
        if line == "models":  # The publisher's own models now come first.
            before, after = (sorted(rows, key=itemgetter("key")) for rows in (before, after))
        assert lost_values(before, after) == [], line


def test_a_home_keeps_its_engine_lease_weights_and_import_with_no_network(site, customer, tiny_hub):
    requests = len(tiny_hub.requests)
    assert_reports_as_before(customer, *tour.HOME_REPORTS)
    before, after = customer.reports[HELLO_IMPORTED], customer.json(HELLO_IMPORTED)
    assert after["text"] == before["text"] and not lost_values(before["weights"], after["weights"])
    assert TODAY.run_python("-c", USE_FROM_PYTHON, env=customer.cli.env) == 4
    assert customer.json("rollback")["engine_version"] == "1.0.0"
    customer(HELLO)
    assert len(tiny_hub.requests) == requests


def test_an_air_gapped_home_keeps_its_lease_and_its_request_is_answered(site, vendor):
    user = site.user("air-gapped", TODAY)
    before = user.reports["activate --offline-lease lease.json"]
    assert lost_values(before, user.json("status")) == []

    site.user("air-gapped")("activate --offline-request again.json")
    vendor("licensing offline --state service --key {key} again.json --output new.json --lease 30d")
    assert user.json("activate --offline-lease new.json")["expires_at"] < before["expires_at"]


def test_a_key_in_the_keyring_renews_at_the_released_service(site, customer):
    with site.service():
        site.user("customer")("activate --key-store keyring")
        assert list(site.folder.glob("config/*.secret"))
        assert not list(customer.cli.folder.rglob("key.pem"))
        assert customer.json("activate --refresh")["state"] == "active"


def test_a_device_is_not_taken_for_a_clone_before_or_after_its_upgrade(site, vendor, customer):
    with site.service(TODAY):
        for user in (site.user("customer"), customer) * 2:
            user("activate --refresh")
            user("activate --refresh")
    assert vendor.json("licensing show --state service {key}")["unreturned_leases"] == 0


def test_a_tuning_is_used(site, released, customer):
    tune = ("-c", TUNE_WITH_A_GAIN, "tune", MODEL, "--context", "512", "--json")
    assert released.run_python(*tune, env=customer.cli.env)["stored"]["micro_batch"] == 96
    customer(f"run {MODEL} Hello --tokens 100 --context 512 --checkpoint-every 50 --out tuned")
    saved = json.loads((site.folder / "tuned" / "checkpoint" / "checkpoint.json").read_bytes())
    assert saved["run"]["micro_batch"] == 96


def test_a_typed_line_is_recalled(site, customer):
    def chat(user):
        return Terminal([user.cli.program, "chat", MODEL, "--max-tokens", 2], user.cli.env)

    with chat(site.user("customer")) as terminal:
        terminal.enter("Remember me")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    with chat(customer) as terminal:
        terminal.wait_for_prompt()
        terminal.type(UP)
        terminal.wait(lambda text: text.endswith(">>> Remember me"))


def test_a_saved_chat_is_continued(site, customer):
    before = json.loads((customer.cli.folder / "state" / "chats" / "zoe.json").read_bytes())
    customer(f"chat {MODEL} --load zoe --lines --max-tokens 8", stdin="Who?\n/save ./again.json\n")
    after = json.loads((site.folder / "again.json").read_bytes())
    assert [turn["question"] for turn in after["turns"]] == ["My name is Zoë.", "Who?"]
    assert lost_values([before["system"], before["turns"]], [after["system"], after["turns"]]) == []


@pytest.mark.parametrize(
    "line",
    [f"{STORY} --out cut --resume", f"run {MODEL} --resume-from cut"],
    ids=["resume", "resume-from"],
)
def test_a_cut_run_is_resumed_to_the_text_of_an_uncut_one(site, customer, line):
    record = customer.json(line)
    assert 0 < record["resumed_tokens"] < record["generated_tokens"]
    cut, whole = (site.folder / name / "gen.txt" for name in ("cut", "whole"))
    assert cut.read_bytes() == whole.read_bytes()


def test_a_new_customer_installs_from_the_release(site):
    newcomer = site.user("newcomer", TODAY)
    assert newcomer.json(INSTALL)["engine_version"] == "1.0.1"
    newcomer("verify")


def test_a_publisher_goes_on_releasing(site, vendor, customer):
    assert_reports_as_before(vendor, *tour.PUBLISHER_REPORTS)
    vendor("publish refresh --state publisher")
    vendor(f"{PACK} 1.0.2")
    vendor("publish rotate root --state publisher")
    vendor("publish release --state publisher")
    vendor("publish withdraw 1.0.1 --state publisher")

    assert customer.json("update")["engine_version"] == "1.0.2"
    assert customer.json("rollback")["engine_version"] == "1.0.0"  # 1.0.1 is withdrawn.
    customer(HELLO)


def test_quickstart_makes_one_new_pack_and_keeps_the_publisher_and_licence(
    released, tiny_hub, tmp_path
):
    site = Site(tmp_path / "site", released, tiny_hub)
    old, new = site.user("home"), site.user("home", TODAY)
    # This hub has no real model, so quickstart stops at the weights until some are imported.
    assert "activated" in old("quickstart --backend cpu --model smollm2_135m", code=6).err
    site.values["weights"] = tiny_qwen.dense().gguf()
    old("import mine {weights}")
    first = old("quickstart --model mine")
    licence = old.record("status")["licence_id"]
    old.record("version")
    root = old.json("update")["root_sha256"]

    assert_reports_as_before(new, "status", "version")
    upgrade = new("quickstart --model minilm_l6", code=6).err
    assert "Signing" in upgrade and "Weights for all-MiniLM-L6-v2" in upgrade
    assert "minilm_l6" in new("models").out
    versions = new.json("version")
    assert versions["engine_version"] == versions["version"]

    again = new("quickstart --model mine")
    assert again.out == first.out != "" and "Signing" not in again.err
    assert new.json("update")["root_sha256"] == root
    assert new.json("activate --refresh")["licence_id"] == licence
    new("deactivate")
    kept = json.loads((new.cli.folder / "state" / "embedded" / "licence.json").read_bytes())
    site.values["key"] = kept["key"]
    assert new.json(ACTIVATE, stdin=kept["password"])["licence_id"] == licence

    new("install --hold --version 0.1.0")
    assert "Engine 0.1.0" in new("quickstart --model mine").err


def place_order(client):
    order, headers = {"owner": "Shop", "password": PASSWORD}, {"Idempotency-Key": "order-1"}
    return client.post("/admin/v1/licences", json=order, headers=headers).raise_for_status().json()


def read_everything(site, client):
    licence = site.reports["customer"]["status"]["licence_id"]
    routes = ("licences", f"licences/{licence}/devices", "audit")
    return {route: client.get(f"/admin/v1/{route}").raise_for_status().json() for route in routes}


def assert_the_service_goes_on(site, customer, client):
    """The tour's admin token, device key, licence key and password all still work."""
    licence = customer.reports["status"]["licence_id"]
    client.patch(f"/admin/v1/licences/{licence}", json={"seats": 3}).raise_for_status()
    assert customer.json("activate --refresh")["seats"] == 3
    assert site.values["other"] in [device["id"] for device in customer.json("devices")]
    Owner(site.values["url"]).sign_in(site.values["key"])
    assert place_order(client)["key"]


def test_a_database_keeps_its_rows_sign_ins_and_replies(site, customer, database_option):
    state = "service"
    if database_option:
        state = "on-postgresql"
        site.user("vendor")(f"licensing restore --state {state} licences.backup {database_option}")
    with site.service(state=state) as client:
        browser = Owner(site.values["url"]).sign_in(site.values["key"])
        reply, before = place_order(client), read_everything(site, client)

    with site.service(TODAY, state) as client:
        assert lost_values(before, read_everything(site, client)) == []
        assert place_order(client) == reply
        assert site.values["other"] in words(browser.get("/devices"))
        assert_the_service_goes_on(site, customer, client)


def test_a_backup_is_restored_whole(site, vendor, customer, database_option):
    vendor(f"licensing restore --state restored licences.backup {database_option}")
    for line in tour.SERVICE_REPORTS:
        restored = vendor.json(line.replace("service", "restored"))
        assert lost_values(vendor.reports[line], restored) == [], line
    vendor("licensing rotate-key --state restored")  # This needs the authority's private key.
    with site.service(TODAY, "restored") as client:
        plans = vendor.reports.get("licensing plan list --state service", [])
        assert lost_values(plans, client.get("/admin/v1/plans").json()["plans"]) == []
        assert_the_service_goes_on(site, customer, client)


def indexed_packs(release):
    """List each pack's version and channels in a release's newest index, under whichever key."""
    newest = max(release.glob("*.targets.json"), key=lambda path: int(path.name.split(".")[0]))
    target = json.loads(newest.read_bytes())["signed"]["targets"]["index.json"]
    index = json.loads((release / f"{target['hashes']['sha256']}.index.json").read_bytes())
    return {
        key: [(entry["pack"]["version"], *entry["channels"]) for entry in index[key]]
        for key in ("packs", "later_packs", "channel_packs")
        if key in index
    }


@with_a_fleet
def test_an_index_with_three_lists_of_packs_gives_each_pack_once(site, vendor):
    before = indexed_packs(site.folder / "release")
    assert [len(packs) for packs in before.values()] == [2, 1, 1]
    newcomer = site.user("newcomer", TODAY)
    assert newcomer.json(f"{INSTALL} --version 0.9.0")["engine_version"] == "0.9.0"
    assert newcomer.json("install --channel beta")["engine_version"] == "2.0.0"

    assert_reports_as_before(vendor, "publish model list --state publisher")
    vendor("publish promote 0.9.0 --channel beta --state publisher")
    vendor("publish release --state publisher")
    after = indexed_packs(site.folder / "release")
    assert sorted(
        (version, sorted(channels)) for packs in after.values() for version, *channels in packs
    ) == [
        ("0.9.0", ["beta", "stable"]),
        ("1.0.0", ["stable"]),
        ("1.0.1", ["stable"]),
        ("2.0.0", ["beta"]),
    ]
    assert newcomer.json("install --channel stable")["engine_version"] == "1.0.1"


@with_a_fleet
def test_a_home_keeps_its_packages_pulls_and_imports_with_no_network(office, tiny_hub):
    requests = len(tiny_hub.requests)
    shown = [line for line in office.reports if line.startswith("show ")]
    assert_reports_as_before(office, *tour.HOME_REPORTS, *shown, "embed vectors Hello")
    office("chat --continue --lines --max-tokens 2", stdin="/save ./last.json\n")
    last = json.loads((office.site.folder / "last.json").read_bytes())
    assert (last["model"], [turn["question"] for turn in last["turns"]]) == ("acme", ["Hello"])
    assert office.json("rollback acme")["version"] == "1.0.0"
    # They all have the same tensors.
    texts = {office(f"run {name} Hello --tokens 8").out for name in tour.FLEET_MODELS}
    assert len(texts) == 1 and texts != {""}
    assert len(tiny_hub.requests) == requests


@with_a_fleet
def test_a_service_keeps_its_plans_tokens_links_and_private_weights(site, vendor, office):
    assert_reports_as_before(vendor, *tour.FLEET_SERVICE_REPORTS)
    newcomer = site.user("newcomer", TODAY)
    newcomer(INSTALL)
    newcomer("device-id --regenerate")
    with site.service(TODAY) as client:
        assert_reports_as_before(office, f"enrolment list {tour.AS_FLEET_OWNER}")
        assert newcomer.json(ENROL)["plan"] == "pro"
        newcomer("pull acme")
        assert office.json("activate --refresh")["state"] == "active"
        updated = office.json("update")
        assert (updated["changed"], updated["held"], updated["channel"]) == (False, True, "beta")

        token = site.values["link"].partition("?token=")[2]
        owner = Owner(site.values["url"])
        owner.post("/set-password", token=token, new=PASSWORD, again=PASSWORD)
        assert "Acme Chat" in words(owner.sign_in(site.values["trial_key"]).get("/devices"))
        order = {"owner": "Shop", "password": PASSWORD, "plan": "pro"}
        assert client.post("/admin/v1/licences", json=order).json()["seats"] == 5


@with_a_fleet
def test_a_bundle_is_installed_from_and_refreshed(site, vendor, office, tiny_hub):
    requests, remote = len(tiny_hub.requests), site.user("remote", TODAY)
    assert remote.json("install --source bundle --root-sha256 {root}")["engine_version"] == "1.0.1"
    remote("device-id --regenerate")
    remote("activate --offline-request remote.json")
    vendor("licensing offline --state service --key order-7 remote.json --output answer.json")
    remote("activate --offline-lease answer.json")
    for name in ("acme", "mini"):
        remote(f"pull {name} --from bundle")
    assert remote("run acme Hello --tokens 2").out

    (before,) = (it for line, it in office.reports.items() if line.startswith("bundle "))
    after = office.json("bundle --version 1.0.1 --output bundle")
    assert lost_values(before["models"], after["models"]) == [] != before["models"]
    assert len(tiny_hub.requests) == requests


@with_a_fleet
def test_a_system_install_keeps_its_engine_lease_and_weights(site, released, tmp_path):
    visible = (site.folder, released.source.parent)
    released.source.parent.chmod(0o755)
    runs = [f"run {name} Hello --tokens 8 --threads 1" for name in (MODEL, "acme", "ours", "hers")]
    with machines.running(tmp_path, *visible) as machine:
        root, alice = (site.account(machine, name, released) for name in ("root", "alice"))
        with site.service():
            root("install --system --source {site}/release --root-sha256 {root} --version 1.0.0")
            root(f"{ENROL} --system")
            root(f"pull --system {MODEL}")
            root("pull --system acme")
        machine.write("/var/lib/shared.gguf", tiny_qwen.dense().gguf().read_bytes())
        root("import --system ours /var/lib/shared.gguf")
        alice("import hers /var/lib/shared.gguf")
        text = alice(runs[1]).out
        for line in tour.HOME_REPORTS:
            alice.record(line)

        reports = alice.reports
        root, alice = (site.account(machine, name, TODAY) for name in ("root", "alice"))
        alice.reports = reports
        assert_reports_as_before(alice, *tour.HOME_REPORTS)
        assert all(alice(line).out for line in (runs[0], *runs[2:]))
        with site.service(TODAY):
            assert root.json("activate --refresh --system")["state"] == "active"
            assert root.json("update --system")["engine_version"] == "1.0.1"
        assert alice(runs[1]).out == text != ""
        root("uninstall --system --weights")
        assert not list(machine.path("/etc/systemd/system").glob("veizik-*"))
