"""No small model writes Markdown or escapes on demand, so here the pieces come from a script."""

import os
import re
import sys

from tests.cli.chat.terminal import Terminal
from veizik.cli.chat.markdown import Pending, advance
from veizik.cli.chat.plain import plain_output

PLAY = """
import sys
from veizik.cli.chat import screen
from veizik.engine.progress import Progress
screen._SHORTEST_FRAME = screen._REST_FACTOR = 0
thinking, answer = sys.argv[1:]
with screen.markdown_output() as view:
    view.reading(Progress("reading", 1000, 0, 500))
    view.thinking(thinking)
    for start in range(0, len(answer), 9):
        view.answer(answer[start : start + 9])
"""
ESCAPES = "a\x1b]0;title\x07 b\x1b[2J c\x9b2J d\x08\r e&#27;[2J f&#13; <http://g/%1B]52;c;AA%07>"
OURS = re.compile(r"\x1b\[(?:[0-9;]*m|A|2K|\?7[hl]|\?2004[hl])")


def play(thinking, answer, *prefix):
    command = [*prefix, sys.executable, "-c", PLAY, thinking, answer]
    with Terminal(command, os.environ, rows=8, columns=40) as terminal:
        assert terminal.exit_code() == 0, terminal.text
        return terminal


def test_blocks_taller_than_the_screen_end_up_drawn_once():
    rows = "".join(f"| {'wider' * (number // 4)} | {number} |\n" for number in range(14))
    code = "".join(f"print({number})\n" for number in range(20))
    answer = f"**Bold** {'word ' * 90}\n\n| a | b |\n|---|---|\n{rows}\n```python\n{code}```\nEnd"
    terminal = play("Let me think.", answer)
    expected = [line.plain.rstrip() for line in advance(Pending(answer), 39, last=True).finished]
    assert terminal.text.split("\n") == ["Let me think.", "", *expected]
    assert [cell.bold for cell in terminal.cells[2][:6]] == [True] * 4 + [False] * 2
    assert b"\x1b[2mLet me think.\x1b[0m" in terminal.raw


def test_a_model_cannot_steer_the_terminal():
    terminal = play(ESCAPES, f"{ESCAPES}\n\n```{ESCAPES}\n{ESCAPES}\n```\n|{ESCAPES}|\n|-|")
    rest = OURS.sub("", terminal.raw.decode().replace("\r\n", "\n").replace("\r\x1b[A", ""))
    assert "title" in rest
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", rest)


def test_nor_can_it_through_a_pipe(capsys):
    with plain_output() as listener:
        listener.thinking("hm\x1b[2J")
        listener.answer("**a**\x1b")
        listener.answer("[2J\x9b\x07")
    assert capsys.readouterr() == ("**a**[2J\n", "hm[2J\n")


def test_no_color_is_honoured():
    terminal = play("Hm.", "# Title\n`code`", "env", "NO_COLOR=1")
    assert terminal.text == "Hm.\n\nTitle\ncode"
    assert not re.search(rb"\x1b\[[0-9;]*m", terminal.raw)
