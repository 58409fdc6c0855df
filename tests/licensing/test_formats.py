"""Keys, durations, ids and the judging of a lease: no network and no database."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from veizik_base import times
from veizik_base.errors import NotActivatedError, UsageError
from veizik_base.times import DAY, HOUR
from veizik_licensing.device.identity import Identity
from veizik_licensing.lease import Lease, Refusal, Signer, open_statement
from veizik_licensing.licence_key import new_key, parse_key
from veizik_licensing.protocol import checked_service_url
from veizik_licensing.standing import judge
from veizik_manifests.keys import PrivateKey, PublicKey

START = 1_800_000_000
LEASE = Lease(
    device_id="d" * 16,
    nonce="n",
    issued_at=START,
    expires_at=START + 7 * DAY,
    grace_ends_at=START + 14 * DAY,
    licence_id="lic",
    owner="A",
    plan="pro",
    seats=2,
)
AUTHORITY = PrivateKey.generate()
SYMBOLS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


@pytest.mark.parametrize(
    "retype",
    [
        str.lower,
        lambda key: key.replace("-", ""),
        lambda key: f' "{key.replace("-", " ")}"\r\n',
        lambda key: key.replace("-", "\u2013\u00a0"),
        lambda key: key.replace("0", "O").replace("1", "l"),
        lambda key: key.removeprefix("VZ-"),
        lambda key: "\ufeff" + "".join(chr(ord(symbol) + 0xFEE0) for symbol in key),
    ],
)
def test_a_key_is_understood_however_it_is_typed(retype):
    for key in (new_key() for _ in range(20)):
        assert parse_key(retype(key)) == key


def test_every_single_slip_in_a_key_is_caught():
    key = new_key().replace("-", "")[2:]
    slips = {key[:at] + symbol + key[at + 1 :] for at in range(25) for symbol in SYMBOLS}
    slips |= {key[:at] + key[at + 1] + key[at] + key[at + 2 :] for at in range(20)}
    slips |= {key[:at] + key[at + 1 :] for at in range(25)}
    for slip in slips - {key}:
        with pytest.raises(UsageError, match="mistyped"):
            parse_key(f"VZ-{slip}")


@given(st.integers(0, 10**8))
def test_durations_round_trip(seconds):
    assert times.parse_duration(times.format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2031-12-31", "2031-12-31T23:59:59Z"),
        ("2031-12-31T17:00+02:00", "2031-12-31T15:00:00Z"),
        (" 2031-12-31 17:00z", "2031-12-31T17:00:00Z"),
        ("2D", "1970-01-03T00:00:00Z"),
        ("999999999d", "9999-12-31T23:59:59Z"),
        ("Never", None),
    ],
)
def test_expiry_dates(text, expected):
    assert times.iso_time(times.parse_expiry(text, 0)) == expected


@pytest.mark.parametrize("text", ["01/02/2031", "2031-02-30", "soon", "", "-1d", "7"])
def test_an_unclear_date_is_refused(text):
    with pytest.raises(UsageError, match="not a date"):
        times.parse_expiry(text, 0)


@pytest.mark.parametrize(
    "url", ["http://example.invalid", "ftp://x", "https://", "https://a:b@x", "https://x?y", "x:y"]
)
def test_a_service_address_must_be_private_and_plain(url):
    with pytest.raises(UsageError):
        checked_service_url(url)


@pytest.mark.parametrize(
    ("changes", "clock", "mark", "state", "reason"),
    [
        ({}, 0, 0, "active", ""),
        ({}, 7 * DAY - 1, 0, "active", ""),
        ({}, 7 * DAY, 0, "grace", "grace"),
        ({}, 14 * DAY, 0, "expired", "lease_ended"),
        ({}, -300, 0, "active", ""),
        ({}, -HOUR, 0, "expired", "clock_set_back"),
        ({}, DAY, 15 * DAY, "expired", "clock_set_back"),
        ({}, 14 * DAY - 60, 14 * DAY, "expired", "lease_ended"),
        ({"clock_offset": 400 * DAY}, -400 * DAY, 0, "active", ""),
        ({"clock_offset": 400 * DAY}, -386 * DAY, 0, "expired", "lease_ended"),
        ({"licence_expires_at": START + DAY}, DAY, 0, "refused", "licence_expired"),
        ({"device_id": "e" * 16}, 0, 0, "inactive", "other_device"),
    ],
)
def test_judging(changes, clock, mark, state, reason):
    standing = judge(replace(LEASE, **changes), LEASE.device_id, START + clock, START + mark)
    assert (standing.state, standing.reason) == (state, reason)


def test_renewal_is_wanted_from_half_way_but_not_across_an_air_gap():
    def wanted(lease, days):
        return judge(lease, lease.device_id, START + days * DAY, 0).wants_renewal

    assert [wanted(LEASE, days) for days in (3, 4, 8)] == [False, True, True]
    assert [wanted(replace(LEASE, offline=True), days) for days in (4, 8)] == [False, True]


@pytest.mark.parametrize("statement", [LEASE, Refusal("d", "n", 1, "pro", "device_off", "m", "h")])
def test_a_signed_statement_reads_back(statement):
    data = json.dumps(Signer.certified_by(AUTHORITY).sign(statement)).encode()
    authority = PublicKey.of(AUTHORITY)
    assert open_statement(data, authority) == replace(statement, publisher=authority.fingerprint)


def _lengthened(envelope):
    payload = json.loads(base64.b64decode(envelope["payload"])) | {"expires_at": 2**33}
    return envelope | {"payload": base64.b64encode(json.dumps(payload).encode()).decode()}


@pytest.mark.parametrize(
    "change",
    [
        _lengthened,
        lambda envelope: envelope | {"certificate": None},
        lambda envelope: envelope | {"certificate": Signer.certified_by(AUTHORITY).certificate},
        lambda envelope: envelope | {"payloadType": "application/vnd.veizik.refusal+json"},
        lambda envelope: Signer.certified_by(PrivateKey.generate()).sign(LEASE),
        lambda envelope: replace(Signer.certified_by(AUTHORITY), publisher="other").sign(LEASE),
        lambda envelope: [],
    ],
)
def test_a_changed_or_foreign_lease_is_refused(change):
    data = json.dumps(change(Signer.certified_by(AUTHORITY).sign(LEASE))).encode()
    with pytest.raises(NotActivatedError):
        open_statement(data, PublicKey.of(AUTHORITY))


def _identity(folder, state, machine_id):
    (folder / "machine-id").write_text(machine_id)
    return Identity.locate(folder / state, [folder / "absent", folder / "machine-id"])


def test_a_machine_keeps_its_id_through_a_reinstall_without_writing(tmp_path):
    first = _identity(tmp_path, "one", "ab" * 16 + "\n")
    assert first.id == _identity(tmp_path, "two", "ab" * 16).id == "901e45fe723f11e3"
    assert not (tmp_path / "one").exists()


def test_machines_that_share_a_home_folder_keep_apart(tmp_path):
    first, second = (_identity(tmp_path, "shared", digits * 16) for digits in ("ab", "cd"))
    assert first.id != second.id
    assert first.folder != second.folder


@pytest.mark.parametrize("invalid", ["", "\n", "uninitialized\n", "0" * 32, "abcd", "é" * 32])
def test_without_a_valid_machine_id_a_random_one_is_stored(tmp_path, invalid):
    first = _identity(tmp_path, "one", invalid)
    assert first == _identity(tmp_path, "one", invalid)
    assert first.id != _identity(tmp_path, "two", invalid).id
