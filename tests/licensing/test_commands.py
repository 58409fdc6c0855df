"""Journeys through the real command line."""

import datetime
import ipaddress
import json
import signal

import pexpect
import pyte
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.cli import EXECUTABLE
from tests.support.daemon import PASSWORD, Daemon, Owner, daemon_process
from tests.support.needs import wait_for
from veizik_licensing.daemon.seating import seats
from veizik_licensing.daemon.terms import licences
from veizik_licensing.licence_key import new_key
from veizik_licensing.protocol import Description
from veizik_manifests.keys import PrivateKey, save_private_key


def activate_with_password(user, key, password=PASSWORD, **options):
    return user("activate", "--key", key, "--password-stdin", stdin=password, **options)


def test_a_vendor_and_a_user_from_init_to_revoke(cli, tmp_path):
    state = tmp_path / "service"

    def vendor(command, *arguments, **options):
        return cli("licensing", command, "--state", state, *arguments, **options)

    assert "licensing init" in vendor("list", code=3).err
    fingerprint = vendor("init", "--json").json()["fingerprint"]
    terms = ("--plan", "team", "--seats", 2, "--expires", "10d", "--models", "Qwen3.5-9B")
    secret = "  two spaces é "
    issued = vendor(
        "issue", "--owner", "Acme", *terms, "--password-stdin", "--json", stdin=f"{secret}\n"
    ).json()
    key = issued["key"]
    assert issued["models"] == ["qwen35_9b"]
    assert issued["id"] in vendor("list", "--expiring").out
    assert vendor("list", "--expiring", "5d", "--json").json() == []

    with Daemon(tmp_path) as known, daemon_process(state) as process:
        assert known.authority.fingerprint == fingerprint
        user = known.user(url=process.url)
        assert user("status", "--json", code=70).json()["state"] == "inactive"
        assert "wrong" in activate_with_password(user, key, secret.strip(), code=6).err
        done = activate_with_password(user, key.lower().replace("-", " "), f"{secret}\r\n")
        assert "team plan" in done.out
        assert "The licence ends in 10 days" in done.err

        status = user("status", "--json").json()
        assert (status["state"], status["plan"], status["seats"]) == ("active", "team", 2)
        assert datetime.datetime.fromisoformat(status["expires_at"]).tzinfo
        (listed,) = user("devices", "--json").json()
        assert listed["id"] == status["device_id"] == user("device-id").out.strip()
        assert listed["enabled"] and listed["this_device"] and listed["last_seen"]

        vendor("rotate-key")
        vendor("amend", issued["id"], "--seats", 3, "--expires", "never")
        assert "3 seats" in user("activate", "--refresh").out
        assert listed["id"] in vendor("show", "--key", key).out
        vendor("suspend", key)
        assert "suspended" in user("activate", "--refresh", code=74).err
        assert user("status", "--json", code=74).json()["state"] == "refused"
        vendor("resume", key)
        vendor("reset-password", key, "--password-stdin", stdin=PASSWORD)
        activate_with_password(user, key, f"{PASSWORD}\r\n\r\n".encode("utf-16"))
        Owner(process.url).sign_in(key).get("/activate", user_code="BCDF-GHJK")
        vendor("backup", "--output", tmp_path / "saved")
        vendor("revoke", key)
        assert "licence.revoked" in vendor("audit", key).out

    assert "Could not reach" in user("deactivate", code=6).err
    log = process.log.read_text()
    assert "/v1/activate" in [json.loads(line).get("route") for line in log.splitlines()]
    assert not any(text in log for text in (key, PASSWORD, "two spaces", "BCDF"))
    restored = cli("licensing", "restore", "--state", tmp_path / "new", tmp_path / "saved")
    assert "1 licence, 1 device" in restored.out


@pytest.mark.parametrize("flags", [(), ("--debug",)], ids=["normal", "debug"])
def test_debug_lines_explain_a_failed_sign_in_and_stay_out_of_the_json_log(simple, http, flags):
    key = simple.issue()
    with daemon_process(simple.state, *flags) as process:
        http.get(f"{process.url}/v1/devices", auth=(key, "hunter2 hunter2"))
    log = process.log.read_text()
    entries = [json.loads(line) for line in log.splitlines() if not line.startswith("debug: ")]
    assert [entry["event"] for entry in entries] == ["request"]
    assert ("debug: A sign-in from 127.0.0.1 has a wrong password." in log) == bool(flags)
    assert key not in log
    assert "hunter2" not in log


def test_full_seats_devices_and_a_new_id(simple):
    key, user = simple.issue(seats=1), simple.user()
    other = simple.machine().activate(key)
    assert other.id in activate_with_password(user, key, code=74).err
    assert "--password-stdin" in user("devices", code=70).err
    with_password = ("--key", key, "--password-stdin")
    assert "0 of 1 seat" in user("devices", "disable", "0001", *with_password, stdin=PASSWORD).out
    activate_with_password(user, key)
    assert "on (this device)" in user("devices").out

    old = user("device-id").out.strip()
    user("devices", "off", old)
    user("status", code=74)
    user("devices", "on", old, code=74)
    user("devices", "on", old, *with_password, stdin=PASSWORD)
    user("status")

    assert user("device-id", "--regenerate").out.strip() != old
    user("devices", "off", old, *with_password, stdin=PASSWORD)
    activate_with_password(user, key)
    assert user("deactivate").out == "Deactivated.\n"
    assert simple.summary(key)["seats_used"] == 0


def test_devices_in_any_script_line_up_and_are_named_in_any_case(simple):
    key, user = simple.issue(seats=9), simple.user()
    for name in ("開発サーバー", "E\u0301cole", "laptop 🚀"):
        simple.add_device(key, name)
    simple.add_device(key, "Сейф", offline_seconds=3600)
    with_password = ("--key", key, "--password-stdin")
    screen = pyte.Screen(120, 10)
    pyte.Stream(screen).feed(
        user("devices", *with_password, stdin=PASSWORD).out.replace("\n", "\r\n")
    )
    system_column = screen.display[0].index("SYSTEM")
    assert [screen.buffer[row][system_column].data for row in range(5)] == list("SDDDD")
    switched = user("devices", "off", "сейф", *with_password, stdin=PASSWORD)
    assert "Сейф" in switched.out
    assert "air-gapped, so it can run until" in switched.err


def test_across_an_air_gap_with_files_saved_on_windows(simple, cli, tmp_path):
    simple.stop()
    key, user = simple.issue(), simple.user()
    request, lease = tmp_path / "my request é.json", tmp_path / "lease.json"
    user("activate", "--offline-request", request)
    request.write_text(request.read_text(), encoding="utf-8-sig", newline="\r\n")
    cli("licensing", "offline", "--state", simple.state, "--key", key, request, "--output", lease)
    lease.write_text(lease.read_text(), encoding="utf-16", newline="\r\n")
    user("activate", "--offline-lease", tmp_path / "absent", code=3)
    user("activate", "--offline-lease", lease)
    (user.folder / "config.toml").write_text('weights_check = "quick"')
    status = user("status").out
    assert "Air-gap lease" in status
    assert "quick check" in status
    assert "stays taken" in user("deactivate", "--local").err
    full = simple.issue()
    simple.add_device(full, "holder")
    answer = ("licensing", "offline", "--state", simple.state, request, "--output", lease)
    assert "licensing amend --seats" in cli(*answer, "--key", full, code=74).err
    freed = cli("licensing", "release", "--state", simple.state, key, "--device", status.split()[3])
    assert "0 of 1" in freed.out


@pytest.mark.parametrize(
    ("arguments", "code", "output"),
    [
        (("activate", "--key", "VZ-00000-00000-00000-00000-00001"), 2, "checksum"),
        (("activate", "--key", new_key()), 2, "no terminal"),
        (("activate", "--key", new_key(), "--password", "hunter2"), 2, "--password-stdin"),
        (("activate", "--key", new_key(), "--password-stdin"), 2, "empty"),
        (("activate", "--refresh", "--no-browser"), 2, "together"),
        (("devices", "off"), 2, "then a device"),
        (("activate",), 6, "quickstart"),
        (("status",), 70, "quickstart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_explained_before_any_request(cli, arguments, code, output):
    result = cli(*arguments, code=code)
    assert output in result.err
    assert "hunter2" not in result.err


def test_at_a_terminal_the_password_is_asked_for_without_echo(simple):
    arguments = ["activate", "--key", simple.issue()]
    with pexpect.spawn(EXECUTABLE, arguments, env=simple.user().env, timeout=120) as terminal:
        terminal.expect("Password: ")
        terminal.sendline(PASSWORD)
        shown = terminal.read().decode()
    assert "Activated" in shown
    assert PASSWORD not in shown


@pytest.mark.parametrize("display", ["", ":test"])
def test_a_browser_opens_only_where_there_is_a_display(simple, tmp_path, display):
    opened, browser, user = tmp_path / "opened", tmp_path / "browser", simple.user()
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}.part; mv {opened}.part {opened}\n')
    browser.chmod(0o755)
    env = user.env | {"BROWSER": str(browser), "DISPLAY": display}
    with user.start("activate", env=env, text=True) as activation:
        try:
            link = activation.stderr.readline().split()[-1]
            output = "".join(activation.stderr.readline() for _ in range(2))
            assert ("Opening it" in output) == bool(display)
            if display:
                wait_for(opened.exists, "the browser")
                assert opened.read_text().strip() == link
            activation.send_signal(signal.SIGINT)
            assert activation.wait() == 130
        finally:
            activation.kill()


def test_tls_is_served_and_checked_against_the_system_trust_store(simple, tmp_path):
    key, now = PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    chain, private = tmp_path / "chain.pem", tmp_path / "tls.pem"
    chain.write_bytes(
        certificate.add_extension(names, False).sign(key, None).public_bytes(Encoding.PEM)
    )
    save_private_key(private, key)

    simple.start(certificate=chain, private_key=private)
    user, licence = simple.user(), simple.issue()
    direct = {"no_proxy": "127.0.0.1"}
    assert "not trusted" in activate_with_password(user, licence, code=6, env=direct).err
    activate_with_password(user, licence, env=direct | {"SSL_CERT_FILE": chain})


def test_amend_names_only_a_few_of_the_devices_that_it_switches_off(simple, cli):
    key = simple.issue(seats=30)
    for number in range(30):
        device = Description(f"{number:016x}", "name", "system")
        simple.do(lambda tx, device: seats.take(tx, licences.find(tx, key), device), device)
    warning = cli("licensing", "amend", "--state", simple.state, key, "--seats", 1).err
    assert "29 devices" in warning
    assert len(warning) < 400
