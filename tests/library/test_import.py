import json
import shlex
import shutil
from pathlib import Path

import pytest
from msgspec import structs
from PIL import Image

from tests.support import tiny_qwen
from tests.support.damage import flip_a_bit, repeat_a_piece
from veizik.guard.engine import check_engine
from veizik.library.importing import import_weights
from veizik.model.lookup import KnownModels
from veizik.model.store import CONVERTER_VERSION, WeightsStore
from veizik_base.errors import NotAllowedError, UsageError
from veizik_base.report import SILENT

HELLO = ("Hello", "--tokens", 2, "--json")


@pytest.fixture
def own(tmp_path):
    """The catalogue's shapes, but other weights."""
    return Path(shutil.copy(tiny_qwen.dense(any_token=True).gguf(), tmp_path / "mes poids é.gguf"))


def row(user, key):
    return next((row for row in user("models", "--json").json() if row["key"] == key), None)


def test_unknown_weights_are_refused_with_the_command_that_trusts_them(user, own):
    refusal = user("run", "qwen35_0p8b", *HELLO, "--weights", own, code=4).err
    user(*shlex.split(refusal[refusal.index("veizik import") :])[1:])
    record = user("run", "Qwen3.5-0.8B", *HELLO).json()
    assert (record["weights"]["path"], record["weights"]["local"]) == (str(own), True)
    assert row(user, "qwen35_0p8b")["local"]


def test_import_is_checked_at_each_start_and_survives_remove(user, own):
    user("import", "My-Tune", own)
    user("run", "my-tune", *HELLO)
    flip_a_bit(own)
    assert "does not match what was imported" in user("run", "my-tune", *HELLO, code=4).err
    user("remove", "my-tune")
    assert row(user, "my-tune") is None
    assert own.exists()


def test_moved_import_can_be_named_in_its_new_place(user, own):
    user("import", "mine", own)
    moved = own.rename(own.with_name("moved.gguf"))
    assert "no longer at" in user("run", "mine", *HELLO, code=3).err
    user("run", "mine", *HELLO, "--weights", moved)


def test_checkpoint_folder_is_converted_once_and_stays_tied_to_its_source(user, tmp_path):
    folder = shutil.copytree(tiny_qwen.dense().checkpoint, tmp_path / "models" / "mon modèle")
    first = user("run", "qwen35_0p8b", *HELLO, "--weights", folder)
    second = user("run", "qwen35_0p8b", *HELLO, env={"VZ_WEIGHTS": folder.parent})
    assert "Converting" in first.err
    assert "Converting" not in second.err
    assert first.json()["weights"] == second.json()["weights"]
    flip_a_bit(folder / "model.safetensors")
    assert (
        "model.safetensors" in user("run", "qwen35_0p8b", *HELLO, "--weights", folder, code=4).err
    )


def test_import_takes_a_catalogue_models_options_only_with_its_shapes(user, own, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    look = ("run", "qwen36_35b_a3b", *HELLO, "--image", tmp_path / "a.png")
    user("import", "qwen36_35b_a3b", tiny_qwen.moe(mtp=True).checkpoint)
    assert user(*look).json()["weights"]["projector_sha256"]
    assert "don't take its options" in user("import", "qwen36_35b_a3b", own).err
    assert "--image does not apply" in user(*look, code=2).err


def limit_plan(user, models):
    """Move the user to a new licence that covers only `models`."""
    state, password = ("--state", user.home.embedded / "licensing"), "a long enough password"
    terms = ("--owner", "Acme", "--models", models, "--password-stdin", "--json")
    key = user("licensing", "issue", *state, *terms, stdin=password).json()["key"]
    user("activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=password)


def test_limited_plan_covers_an_import_under_a_catalogue_name_only_with_its_shapes(user, own):
    limit_plan(user, "qwen35_0p8b")
    user("import", "qwen35_0p8b", own)
    assert user("run", "qwen35_0p8b", *HELLO).json()["weights"]["path"] == str(own)
    user("import", "qwen35_0p8b", tiny_qwen.moe().gguf())
    for name in ("qwen35_0p8b", "Qwen3.5-0.8B"):
        refusal = user("run", name, *HELLO, code=74).err
        assert "does not cover qwen35_0p8b (other shapes)" in refusal


def test_limited_plan_covers_an_import_under_a_new_name_only_if_it_lists_that_name(user, own):
    limit_plan(user, "qwen35_0p8b,listed")
    for name in ("listed", "unlisted"):
        user("import", name, own)
    assert user("run", "listed", *HELLO).json()["weights"]["path"] == str(own)
    assert "does not cover unlisted" in user("run", "unlisted", *HELLO, code=74).err


@pytest.mark.parametrize("form", ["gguf", "checkpoint"])
def test_catalogue_weights_need_their_own_licence_under_any_name(user, tmp_path, form):
    weights = tiny_qwen.dense().gguf()
    if form == "checkpoint":
        weights = shutil.copytree(tiny_qwen.dense().checkpoint, tmp_path / "copy")
        with (weights / "config.json").open("a") as config:
            config.write("\n")
    limit_plan(user, "listed")
    user("import", "listed", weights)
    assert "does not cover qwen35_0p8b" in user("run", "listed", *HELLO, code=74).err
    limit_plan(user, "listed,qwen35_0p8b")
    user("run", "listed", *HELLO)


def test_weights_with_a_piece_repeated_are_refused(reader, own, tmp_path):
    folder = shutil.copytree(tiny_qwen.dense().checkpoint, tmp_path / "checkpoint")
    for file, weights in ((own, own), (folder / "model.safetensors", folder)):
        repeat_a_piece(file)
        assert "is damaged" in reader("import", "bad", weights, code=3).err


def test_damaged_import_record_stops_only_its_own_model(user, own):
    user("import", "mine", own)
    (WeightsStore(user.home).records_folder("mine") / "import.json").write_text("{")
    assert "veizik remove mine" in user("run", "mine", *HELLO, code=4).err
    user("run", "qwen35_0p8b", *HELLO)
    listing = user("models")
    assert "qwen35_0p8b" in listing.out
    assert "mine is left out" in listing.err


def test_fit_measures_the_imported_file_that_run_loads(user, own):
    user("import", "mine", own)
    loaded = user("run", "mine", *HELLO).json()["weights"]
    as_it_is = user("fit", "mine", "--json").json()["weights"]
    assert loaded["path"] == str(own)
    assert as_it_is == user("fit", own, "--json").json()["weights"]
    assert user("fit", "mine", "--mode", "balanced", "--json").json()["weights"] < as_it_is


def test_another_converters_file_counts_as_absent(user, tmp_path):
    folder = shutil.copytree(tiny_qwen.dense(any_token=True).checkpoint, tmp_path / "checkpoint")
    user("import", "mine", folder)
    run = ("run", "mine", *HELLO, "--mode", "quality")
    user(*run)
    (record,) = WeightsStore(user.home).records_folder("mine").glob("derived-*.json")
    other = {"converter": CONVERTER_VERSION + 1}
    record.write_text(json.dumps(json.loads(record.read_text()) | other))
    away = folder.rename(tmp_path / "away")
    assert "no longer at" in user(*run, code=3).err
    away.rename(folder)
    assert "Converting" in user(*run).err
    assert "onvert" not in user(*run).err


def test_pull_goes_back_to_the_catalogues_weights(user, own):
    user("import", "qwen35_0p8b", own)
    assert "veizik import qwen35_0p8b" in user("pull", "qwen35_0p8b").err
    assert not user("run", "qwen35_0p8b", *HELLO).json()["weights"]["local"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<html>Sign in</html>", "not a GGUF file"),
    ],
)
def test_unreadable_file_is_named_as_such(reader, own, spoil, words):
    own.write_bytes(spoil(own.read_bytes()))
    assert words in reader("import", "bad", own, code=3).err
    assert words in reader("run", "qwen35_0p8b", *HELLO, "--weights", own, code=3).err


def test_bad_name_or_a_folder_of_several_models_is_refused(reader, own):
    assert "can't be a model's name" in reader("import", "../up", own, code=2).err
    shutil.copy(tiny_qwen.moe().gguf(), own.parent)
    assert "more than one model" in reader("import", "two", own.parent, code=2).err


def test_publisher_can_turn_importing_off(user, own):
    user("import", "earlier", own)
    closed = structs.replace(check_engine(user.home).catalogue, allow_import=False)
    known = KnownModels(closed, user.home)
    with pytest.raises(NotAllowedError, match="catalogue's weights only"):
        import_weights(known, "mine", own, None, SILENT)
    assert known.named == list(closed.models)
    for name in ("mine", "./mine.gguf", "acme/mine-GGUF"):
        with pytest.raises(UsageError) as refusal:
            known.find(name)
        assert refusal.value.hint.endswith("catalogue's weights only.")


def test_import_outlives_the_folder_it_was_made_from_and_ignores_hidden_files(user, own):
    own.with_name(f"._{own.name}").write_text("left by macOS")
    here = own.parent / "here"
    here.mkdir()
    user("import", "mine", "..", cwd=here)
    here.rmdir()
    assert row(user, "mine")["weights"] == [str(own)]


def test_command_that_trusts_a_changed_projector_keeps_its_model(user, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    for path in row(user, "qwen36_35b_a3b")["weights"][1:]:
        shutil.copy(path, tmp_path)
    user("import", "qwen36_35b_a3b", tmp_path)
    with next(tmp_path.glob("mmproj*")).open("ab") as projector:
        projector.write(bytes(32))
    look = ("run", "qwen36_35b_a3b", *HELLO, "--image", tmp_path / "a.png")
    refusal = user(*look, code=4).err
    user(*shlex.split(refusal[refusal.index("veizik import") :])[1:])
    assert user(*look).json()["weights"]["projector_sha256"]
