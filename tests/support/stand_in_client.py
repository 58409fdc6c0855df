"""A client of a few files, whose launcher runs this checkout as if it were inside the client."""

import shutil
import sys

from tests.installer.vendor import pack_id, stage
from veizik.model.catalogue import BUNDLED_CATALOGUE
from veizik.site.client import RECORD_FORMAT, RECORD_NAME, ClientRecord
from veizik_base.platform.machine import platform_name
from veizik_manifests.catalogue import CATALOGUE_NAME
from veizik_manifests.manifest import CLIENT, PackId, Requirements

LAUNCHER = f"""\
#!/bin/sh
exec {sys.executable} -I -c '
import pathlib, runpy, sys
from veizik.site import client
running = client.Client(pathlib.Path(sys.argv.pop(1)).resolve().parents[1])
client.running_client = lambda: running
runpy.run_module("veizik", run_name="__main__")
' "$0" "$@"
"""
# For the tests of files alone, this starts at once.
QUICK = "#!/bin/sh\n"


def client_id(version):
    return PackId("qwen", CLIENT, version, platform_name())


def sign_engine(publisher, folder, version):
    """Sign a made-up engine with a catalogue, which `verify` reads."""
    shutil.copy(BUNDLED_CATALOGUE, stage(folder, version) / CATALOGUE_NAME)
    publisher.pack(folder, pack_id(version), "made up", Requirements())


def sign_client(publisher, folder, version, source="", launcher=LAUNCHER):
    """Stage a client in `folder`, where it can be run, and sign it."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/veizik").write_text(launcher)
    (folder / "bin/veizik").chmod(0o755)
    (folder / "notes.txt").write_text(f"client {version}\n")
    record = ClientRecord(version, str(source), publisher.root_sha256, "")
    RECORD_FORMAT.write(folder / RECORD_NAME, record)
    publisher.pack(folder, client_id(version), "this checkout", Requirements())
