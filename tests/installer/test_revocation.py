"""Revoking a key that signs leases, from the publisher's command to a device's start."""

import shutil

import pytest

from tests.support.daemon import PASSWORD, Daemon
from veizik.device.lease import obtain_lease
from veizik.device.licensee import Licensee
from veizik_base.errors import IntegrityError, NotActivatedError
from veizik_installer import install as installer
from veizik_licensing.daemon.rotation import rotate_key


def test_a_device_replaces_a_lease_whose_key_was_revoked(cli, vendor, store, tmp_path):
    def start():
        return obtain_lease(cli.home, store.require(), ("any",))

    def revoke(fingerprint, code=0):
        state = ("--state", vendor.state)
        return cli("publish", "amend", *state, "--revoke-signing-key", fingerprint, code=code)

    with Daemon(tmp_path) as daemon:
        vendor.publisher.amend(daemon.url, daemon.authority)
        vendor.release("1.0.0")
        job = vendor.online_copy()
        vendor.install(store)
        licensee = Licensee.current(cli.home)
        with licensee.connect() as client:
            licensee.device().activate(client, daemon.issue(), PASSWORD, "file")
        first, kept = start(), shutil.copy(licensee.records.lease_file, tmp_path)

        assert "64 hexadecimal digits" in revoke("abc", code=2).err
        in_use = daemon.service.state.signing_fingerprint()
        assert "still signs with that key" in revoke(in_use.upper(), code=2).err
        assert "authority key" in revoke(daemon.authority.fingerprint, code=2).err
        daemon.stop()
        assert "Could not check" in revoke(in_use.upper()).err
        daemon.start()
        job.refresh()
        assert start() == first  # The device has not heard yet.
        installer.update(store)

        # The service itself still signs with that key.
        with pytest.raises(NotActivatedError, match="has revoked the key"):
            start()
        with licensee.connect() as client, pytest.raises(IntegrityError, match="has revoked"):
            Licensee.current(cli.home).device().renew(client)

        rotate_key(daemon.service, None)
        assert start().nonce != first.nonce

    shutil.copy(kept, licensee.records.lease_file)
    with pytest.raises(NotActivatedError, match="has revoked the key"):
        start()
