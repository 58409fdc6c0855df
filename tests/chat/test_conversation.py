from itertools import accumulate

import pytest

from veizik.chat.conversation import Turn, messages, turns_to_keep
from veizik.cli.chat.slash_commands import parse
from veizik_base.errors import UsageError


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [
        ([10] * 6, 6),
        ([10] * 7, 4),  # Not just one goes: half of the context is freed.
        ([10, 10, 60], 1),  # The last turn stays, though it takes more than half.
        ([10, 10, 70], 0),
        ([1_000_000, 10], 1),
    ],
)
def test_a_full_context_drops_several_turns_at_once(sizes, kept):
    turns = [Turn("x" * size) for size in sizes]
    lengths = list(accumulate(reversed(sizes), initial=10))  # The new question has ten tokens.
    assert turns_to_keep(turns, lengths.__getitem__, context=100, reply=25) == kept


def test_a_huge_conversation_is_never_counted_whole():
    def length(kept):
        assert kept <= 100
        return 10 + 10 * kept

    assert turns_to_keep([Turn("x" * 10)] * 100_000, length, context=100, reply=25) == 4


def test_earlier_thinking_is_left_out_and_every_text_is_escaped():
    earlier = [Turn("a", thinking="hidden", answer="b")]
    assert messages("s", earlier, Turn("c\udcff"), str.upper, vision=False) == [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "B"},
        {"role": "user", "content": "C?"},
    ]


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("/SAVE  my notes ", ("/save", "my notes")),
        ("/system one\ntwo", ("/system", "one\ntwo")),
        ("/bye", ("/exit", "")),
        ("/etc/hosts is empty", None),
        ("// a comment", None),
        (" /exit", None),
    ],
)
def test_only_a_slash_and_a_word_make_a_command(line, command):
    assert parse(line) == command


@pytest.mark.parametrize(
    ("line", "said"), [("/sav x", "Did you mean /save?"), ("/clear the air", "takes nothing")]
)
def test_a_mistyped_command_is_not_run(line, said):
    with pytest.raises(UsageError, match=said):
        parse(line)
