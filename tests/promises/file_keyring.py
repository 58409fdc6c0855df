"""A keyring that keeps each secret in a file, in place of the desktop's."""

import os
from pathlib import Path

from keyring.backend import KeyringBackend


class Keyring(KeyringBackend):
    priority = 1

    def set_password(self, service, name, secret):
        _path(service, name).write_text(secret)

    def get_password(self, service, name):
        return _path(service, name).read_text()


def _path(service, name):
    return Path(os.environ["XDG_CONFIG_HOME"], f"{service}-{name}.secret")
