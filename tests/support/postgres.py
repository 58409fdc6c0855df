"""A PostgreSQL server of one's own, on a Unix socket in a temporary folder."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.needs import wait_for


def programs():
    """The folder that holds `initdb`, or None. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"),
        key=lambda path: float(path.parent.parent.name),
        default=None,
    )
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()

    def url(self, name):
        return f"postgresql://veizik@/{name}?host={self._folder}"

    def run(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"licences_{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name}")
        return self.url(name)

    def new_schema(self):
        """As empty as a new database, and much quicker to make."""
        name = f"licences_{next(self._numbers)}"
        self.run(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}&options=-csearch_path%3D{name}"


@contextmanager
def running(*, fsync=False):
    # Not pytest's folder: a socket's path must be short, and another user must reach it.
    with tempfile.TemporaryDirectory(prefix="veizik-pg-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        data = f"--pgdata={folder}/data"
        settings = ["--username=veizik", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        subprocess.run([programs() / "initdb", data, *settings, "--no-sync"], check=True, **options)
        command = [programs() / "postgres", "-D", "data", "-k", folder, "--listen_addresses="]
        log = Path(folder, "log")
        with log.open("wb") as file:
            process = subprocess.Popen([*command, f"--fsync={fsync}"], stderr=file, **options)
        server = Postgres(folder)

        def ready():
            assert process.poll() is None, log.read_text()
            try:
                server.run("SELECT 1")
            except psycopg.OperationalError:
                return False
            return True

        try:
            wait_for(ready, "PostgreSQL")
            yield server
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait()
