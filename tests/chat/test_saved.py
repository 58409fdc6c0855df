import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from veizik.chat import saved
from veizik.chat.conversation import Conversation, Turn
from veizik.prompt.images import load_picture
from veizik_base.errors import InputError, UnavailableError

FORMAT_1 = """{
  "format": 1,
  "model": "qwen35_9b",
  "system": "Be brief.",
  "turns": [{"question": "Ça va ?", "images": [], "thinking": "Hm.", "answer": "Oui.\\nEt toi ?"}]
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_loads_however_an_editor_saved_it(tmp_path, encoding):
    path = tmp_path / "été 1.json"
    path.write_bytes(FORMAT_1.replace("\n", "\r\n").encode(encoding))
    turn = Turn("Ça va ?", (), "Hm.", "Oui.\nEt toi ?")
    assert saved.load(path) == Conversation("Be brief.", [turn])


def test_saving_keeps_images_and_forgotten_turns_and_is_private(tmp_path):
    photo = io.BytesIO()
    Image.new("RGB", (64, 32), "red").save(photo, "JPEG")
    turns = [Turn("Look", (load_picture(photo.getvalue(), 4096),), "", "Red."), Turn("Sure?")]
    saved.save(tmp_path / "a.json", Conversation("", turns, forgotten=1), "m")
    assert saved.load(tmp_path / "a.json") == Conversation("", turns)
    assert (tmp_path / "a.json").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("text", "error", "said"),
    [
        (FORMAT_1[:60], InputError, "not JSON"),
        ('{"name": "package"}', InputError, "not a saved conversation"),
        (FORMAT_1.replace('"question"', '"q"'), InputError, "'question' is missing"),
        (FORMAT_1.replace("[],", '["file:///a.png"],'), InputError, "Invalid base64"),
        (FORMAT_1.replace("[],", '["AAAA"],'), InputError, "not in a known picture format"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), UnavailableError, "Upgrade"),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(tmp_path, text, error, said):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(error, match=said):
        saved.load(tmp_path / "a.json")


def test_half_a_surrogate_pair_is_saved_and_loaded(tmp_path):
    conversation = Conversation("\udcff", [Turn("\ud83d", answer="Yes")])
    saved.save(tmp_path / "a.json", conversation, "m")
    assert saved.load(tmp_path / "a.json") == conversation


def test_damaged_history_starts_again_and_a_newer_one_is_left_alone(cli):
    path = cli.home.state / "chat-history.json"
    saved.add_history(cli.home, "lost")
    path.write_text("{")
    saved.add_history(cli.home, "one\ntwo")
    assert json.loads(path.read_text()) == {"format": 1, "lines": ["one\ntwo"]}
    path.write_text('{"format": 2}')
    saved.add_history(cli.home, "three")
    assert (saved.read_history(cli.home), path.read_text()) == ([], '{"format": 2}')


def test_chats_that_add_to_the_history_at_once_lose_no_line(cli):
    lines = [f"line {number}" for number in range(24)]
    with ThreadPoolExecutor(4) as chats:
        list(chats.map(lambda line: saved.add_history(cli.home, line), lines))
    assert set(saved.read_history(cli.home)) == set(lines)
