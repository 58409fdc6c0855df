"""Today's code reads the records that no command of the tour is sure to store.

The release's private functions store them, so a release that renames one needs its own script.
"""

from tests.support.released import TODAY

KEYRING = """\
import json, pathlib, sys
import keyring.backend
from veizik_licensing.device.keystore import KeyStore

folder = pathlib.Path(sys.argv[1])

class Ring(keyring.backend.KeyringBackend):
    priority = 1
    def set_password(self, service, name, secret):
        (folder / f"{service}-{name}").write_text(secret)
    def get_password(self, service, name):
        return (folder / f"{service}-{name}").read_text()

keyring.set_keyring(Ring())
keys = KeyStore(folder, 600)
key = keys.load() or keys.obtain("keyring")
print(json.dumps([keys.place(), key.public_key().public_bytes_raw().hex()]))
"""
HISTORY = """\
import json, pathlib, sys, types
from veizik.chat import saved

home = types.SimpleNamespace(state=pathlib.Path(sys.argv[1]))
saved.add_history(home, sys.argv[2])
print(json.dumps(saved.read_history(home)))
"""
# The tuning's file is named and matched by these values alone, so it needs no engine.
TUNED_MODEL = """\
import json, pathlib, sys
from types import SimpleNamespace as Values

model = Values(
    home=Values(state=pathlib.Path(sys.argv[1])),
    model=Values(key="mine"),
    mode=Values(name="balanced"),
    engine=Values(sha256="e" * 64),
    weights=Values(model=Values(sha256="a" * 64)),
    config=Values(unified_memory=False),
)
machine, placement = Values(threads=4, gpus=(), unusable=()), Values(gpu=None, gpus=())
"""
STORE_TUNING = """\
from veizik.tools.measure import tuning
path = tuning.store(model, machine, placement, tuning.Setting(threads=3, micro_batch=64), {})
print(json.dumps(str(path)))
"""
READ_TUNING = """\
from veizik.engine import tuning
print(json.dumps(vars(tuning.stored(model, machine, placement))))
"""


def test_a_key_in_the_keyring_is_found(released, tmp_path):
    place, key = released.run_python("-c", KEYRING, tmp_path)
    assert place == "keyring"
    assert TODAY.run_python("-c", KEYRING, tmp_path) == [place, key]


def test_the_history_of_chats_is_continued(released, tmp_path):
    released.run_python("-c", HISTORY, tmp_path, "one\ntwo")
    assert TODAY.run_python("-c", HISTORY, tmp_path, "three") == ["one\ntwo", "three"]


def test_a_tuning_is_found(released, tmp_path):
    released.run_python("-c", TUNED_MODEL + STORE_TUNING, tmp_path)
    found = TODAY.run_python("-c", TUNED_MODEL + READ_TUNING, tmp_path)
    assert found == {"threads": 3, "micro_batch": 64, "cpu_expert_layers": None}
