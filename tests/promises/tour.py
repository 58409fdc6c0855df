"""One tour of the commands, which each version takes so that the results can be compared.

The first half builds up a site, whose files are kept. The second half takes it apart. Only the
newest release and today's code take the second half.
"""

import json
import shutil
import signal
from pathlib import Path

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit
from tests.support.gguf_files import rewrite
from tests.support.needs import wait_for
from tests.support.released import RELEASED
from tests.support.serving import serving
from tests.support.upstream import archive_of, lay_out

MODEL = "qwen35_0p8b"
ACTIVATE = "activate --key {key} --password-stdin --key-store file"
INSTALL = "install --source release --root-sha256 {root}"
PACK = "publish pack --state publisher --catalogue catalogue.json --version"
HELLO = f"run {MODEL} Hello --tokens 8"
HELLO_IMPORTED = "run mine Hello --tokens 8"
STORY = f"run {MODEL} Once --tokens 400 --seed 7 --temperature 1.2 --checkpoint-every 5"
REPOSITORY = "Acme/Tuned-GGUF"
ENROL = "activate --token-file {site}/enrolment.token"
AS_FLEET_OWNER = "--key {fleet_key} --password-stdin"
PRODUCT = "--product 'Acme Chat' --support https://help.example.com"
# A private and a public package, a split import, a pull from the Hub, and LM Studio's model.
FLEET_MODELS = ("acme", "mini", "split", "tuned:q8_0", "studio:q8_0")
# These commands report what is stored, and change none of it.
HOME_REPORTS = ("version", "status", "models", "verify")
PUBLISHER_REPORTS = ("publish status --state publisher",)
SERVICE_REPORTS = tuple(f"licensing {it} --state service" for it in ("list", "show {key}", "audit"))
FLEET_SERVICE_REPORTS = tuple(
    f"licensing {it} --state service" for it in ("show order-7", "plan list", "versions")
)


def build_up(site):
    _write_inputs(site)
    vendor, customer = site.user("vendor"), site.user("customer")
    vendor.record("licensing init --state service")
    site.values["token"] = vendor.record("licensing token --state service shop")["token"]
    terms = "--owner 'Société Acme' --plan team --seats 2 --expires 365d --password-stdin"
    site.values["key"] = vendor.record(f"licensing issue --state service {terms}")["key"]
    with site.service():
        _publish_and_install(site, vendor, customer)
        _activate(site, vendor, customer, site.user("air-gapped"))
    _use_models(site, customer)
    if site.version.commit != RELEASED[0]:  # It has none of these commands.
        _supply_a_fleet(site, vendor, site.user("office"))
    for line in (*PUBLISHER_REPORTS, *SERVICE_REPORTS):
        vendor.record(line)
    vendor.record("licensing backup --state service --output licences.backup")
    return site.keep()


def take_apart(site):
    vendor, customer = site.user("vendor"), site.user("customer")
    _measure(site, customer)
    _make_mistakes(site, customer, site.user("newcomer"))
    with site.service():
        _end_the_licence(vendor, customer, site.user("newcomer"))
        _wind_up_the_fleet(vendor, site.user("office"), site.user("newcomer"))
    _clear_up(vendor, customer)
    return site


def _write_inputs(site):
    """Write the version's own catalogue with a tiny model in it, and weights to import."""
    model = tiny_qwen.dense()
    catalogue = json.loads((site.version.source / "veizik" / "catalogue.json").read_bytes())
    catalogue["models"] = [
        model.catalogue_entry(MODEL) if entry["key"] == MODEL else entry
        for entry in catalogue["models"]
    ]
    (site.folder / "catalogue.json").write_text(json.dumps(catalogue))
    shutil.copytree(model.checkpoint, site.folder / "checkpoint")


def _publish_and_install(site, vendor, customer):
    made = vendor.record("publish init --state publisher --licence-service {url} --encrypt")
    site.values["root"] = made["root_sha256"]
    vendor.record(f"{PACK} 1.0.0")
    vendor(f"{PACK} 1.0.1")
    vendor.record("publish release --state publisher --to release")
    customer.record(f"{INSTALL} --version 1.0.0")
    vendor.record("publish rotate root --state publisher")
    vendor.record("publish amend --state publisher --licence-service {url}")
    vendor.record("publish refresh --state publisher")
    customer.record("update")
    customer.record_failure("not activated", HELLO)


def _activate(site, vendor, customer, air_gapped):
    customer.record(ACTIVATE)
    vendor.record("licensing rotate-key --state service")
    customer.record("activate --refresh")
    air_gapped(INSTALL)
    site.values["other"] = air_gapped.record("device-id --regenerate")["device_id"]
    air_gapped.record("activate --offline-request request.json")
    vendor.record("licensing offline --state service --key {key} request.json --output lease.json")
    air_gapped.record("activate --offline-lease lease.json")
    customer.record("devices")


def _use_models(site, customer):
    customer.record_failure("no weights", HELLO)
    customer.record(f"pull {MODEL}")
    customer.record("convert checkpoint --output mine.gguf --type q8_0")
    customer.record("import mine mine.gguf")
    customer.record(HELLO_IMPORTED)
    customer.record(f"{STORY} --out whole")
    customer.reports["run.json"] = json.loads((site.folder / "whole" / "run.json").read_bytes())
    with customer.start(f"{STORY} --out cut") as process:
        saved = site.folder / "cut" / "checkpoint"
        wait_for(lambda: any(saved.glob("state-??*.bin")) or process.poll(), "ten saved tokens")
        process.send_signal(signal.SIGINT)
        site.exit_codes["Ctrl-C"] = process.wait()
    chat = f"chat {MODEL} --lines --system 'Sois bref, é' --max-tokens 8"
    customer(chat, stdin="My name is Zoë.\n/save zoe\n")
    for line in HOME_REPORTS:
        customer.record(line)


def _supply_a_fleet(site, vendor, office):
    _sell_by_plan(site, vendor)
    _publish_more(site, vendor)
    with site.service():
        office(f"{INSTALL} --channel beta --hold")
        made = office.record(f"enrolment create office --uses 3 {AS_FLEET_OWNER}")
        (site.folder / "enrolment.token").write_text(made["token"])
        office.record(f"{ENROL} --key-store file")
        office.record("pull acme")
        office("pull mini")
        _add_model(site, vendor, "acme 1.1.0")
        _add_model(site, vendor, "mini 1.1.0", "--public")
        vendor("publish release --state publisher")
        vendor.record("publish model withdraw mini 1.1.0 --state publisher")
        office.record("update --check")
        office.record("update")
        office.record(f"enrolment list {AS_FLEET_OWNER}")
        office.record(f"bundle acme mini {MODEL} --version 1.0.1 --no-wheels --output bundle")
    _bring_other_models(site, office)
    for line in (*HOME_REPORTS, "show acme", "show split", "show tuned:q8_0"):
        office.record(line)
    for line in ("publish model list --state publisher", *FLEET_SERVICE_REPORTS):
        vendor.record(line)


def _sell_by_plan(site, vendor):
    vendor(f"licensing init --state service {PRODUCT}")
    plan, issue = "licensing plan set --state service", "licensing issue --state service"
    vendor.record(f"{plan} pro --seats 5 --duration 365d --models all,acme")
    vendor(f"{plan} trial --duration 14d --trial")
    fleet = vendor.record(f"{issue} --owner Fleet --plan pro --reference order-7 --password-stdin")
    trial = vendor.record(f"{issue} --owner Prospect --plan trial --password-link")
    site.values |= {"fleet_key": fleet["key"], "trial_key": trial["key"]}
    site.values["link"] = trial["password_link"]


def _publish_more(site, vendor):
    """Add a sealed pack, a beta and two models. The newest stable pack stays the same."""
    vendor(f"publish amend --state publisher {PRODUCT}")
    archive, sha256 = archive_of(lay_out(site.folder.with_name("engine")))
    site.values["archive"] = archive
    vendor(f"{PACK} 0.9.0 --archive {{archive}} --archive-sha256 {sha256}")
    _add_model(site, vendor, "acme 1.0.0")
    vendor("publish release --state publisher --weights-to weights")
    vendor(f"{PACK} 2.0.0")
    _add_model(site, vendor, "mini 1.0.0", "--public")
    vendor("publish release --state publisher --channel beta")
    vendor.record("publish promote mini 1.0.0 --state publisher")


def _add_model(site, vendor, label, options=""):
    key, version = label.split()
    # Bytes after the last tensor give each version a digest of its own.
    weights = tiny_qwen.dense().gguf().read_bytes() + label.encode().ljust(32)
    (site.folder / "own.gguf").write_bytes(weights)
    add = f"publish model add {key} own.gguf --version {version} --state publisher"
    vendor.record(f"{add} {options}")


def _bring_other_models(site, office):
    weights = tiny_qwen.dense().gguf()
    rewrite(weights, site.folder / "parts" / "split.gguf", parts=2)
    rewrite(weights, site.folder / "vectors.gguf", values={"qwen35.pooling_type": 3})
    rewrite(weights, site.folder / "lmstudio" / "acme" / "Studio-GGUF" / "Studio-Q8_0.gguf")
    office.record("import split parts")
    office("import vectors vectors.gguf")
    office.record("import --from lmstudio lmstudio")
    office.record(f"pull {REPOSITORY}:Q8_0")
    office.record("embed vectors Hello")
    office.record("chat acme Hello --max-tokens 8 --temperature 0", stdin="")


def _measure(site, customer):
    customer.record("doctor")
    customer.record(f"fit {MODEL}")
    customer.record("fit qwen35_9b --gpu 4GB --compare")
    customer.record(f"bench {MODEL} --mode balanced --prompt-tokens 32 --tokens 8 --repeats 1")
    # Whether a tuning is found depends on timing, so only the presence of these keys is compared.
    customer.record(f"tune {MODEL} --context 512 --budget 20s").update(stored=None, speedup=None)
    customer.record(f"tune {MODEL} --reset")["removed"].clear()
    with serving(customer.cli, MODEL) as served:
        customer.reports["serve"] = served.started
        customer.record_failure("a busy port", f"serve {MODEL} --port {served.port}")
        customer.record("ps")
        customer.record("stop")
    customer.record("selftest")
    customer.record("list")


def _make_mistakes(site, customer, newcomer):
    newcomer.record_failure("no engine", HELLO)
    newcomer.record_failure("no source", "install")
    newcomer.record_failure("another root", f"install --source release --root-sha256 {'0' * 64}")
    for situation, line in {
        "an unknown command": "fly",
        "an unknown model": "run qwen99 Hello",
        "an option that does not apply": f"{HELLO} --image cat.png",
        "a request past the context": f"run {MODEL} Hello --tokens 600 --context 512",
        "a missing prompt file": f"run {MODEL} --prompt-file absent.txt",
        "a missing checkpoint": f"run {MODEL} --resume-from absent",
        "no licence service": "activate --refresh",
    }.items():
        customer.record_failure(situation, line)
    flip_a_bit(site.folder / "mine.gguf")
    customer.record_failure("changed weights", HELLO_IMPORTED)
    flip_a_bit(Path(customer.reports["version"]["engine_path"], "bin", "llama-server"))
    customer.record_failure("a changed engine", HELLO)
    customer.record("repair")


def _end_the_licence(vendor, customer, newcomer):
    newcomer(INSTALL)
    newcomer("device-id --regenerate")
    newcomer.record_failure("status before activation", "status")
    newcomer.record_failure("a wrong password", ACTIVATE, stdin="not the password")
    newcomer.record_failure("all seats taken", ACTIVATE)
    customer.record("devices off {other}")
    vendor.record("licensing release --state service {key} --device {other}")
    vendor.record("licensing amend --state service {key} --lease 1s --models smollm2_135m")
    customer("activate --refresh")
    wait_for(lambda: customer.json("status", code=None)["state"] == "grace", "the lease to end")
    customer.record_failure("status in the grace period", "status")
    customer.record_failure("a model outside the plan", HELLO)
    vendor.record("licensing suspend --state service {key}")
    customer.record_failure("a suspended licence", "activate --refresh")
    customer.record_failure("status when refused", "status")
    vendor.record("licensing resume --state service {key}")
    customer.record("deactivate")
    vendor.record("licensing reset-password --state service {key} --password-stdin")
    vendor.record("licensing revoke --state service {key}")


def _wind_up_the_fleet(vendor, office, newcomer):
    office.record("rollback acme")
    office.record("rm split")
    office.record(f"enrolment revoke office {AS_FLEET_OWNER}")
    newcomer.record_failure("a revoked token", ENROL)
    vendor.record("licensing renew --state service order-7")
    vendor.record("licensing replace-key --state service order-7")


def _clear_up(vendor, customer):
    vendor.record("licensing token --state service")
    vendor.record("licensing restore --state restored licences.backup")
    vendor.record("publish withdraw 1.0.0 --state publisher")
    customer.record("rollback")
    customer.record("remove mine")
    customer.record("uninstall --weights")
