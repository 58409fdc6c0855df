"""What every format that is read through a Schema accepts and refuses."""

from typing import Annotated

import pytest

from veizik_base.errors import InputError
from veizik_base.schema import Digest, JsonReader, Natural, Schema, matching
from veizik_manifests.keys import PublicKey

DIGEST = "ab" * 32


class Part(Schema, frozen=True):
    size: Natural
    name: Annotated[str, matching("left|right", "a side")] = "left"
    sha256: Digest = DIGEST
    signer: PublicKey | None = None
    tags: tuple[str, ...] = ()


class Whole(Schema, frozen=True):
    parts: tuple[Part, ...]


def read(**part):
    return JsonReader("a.json", InputError, "Mend it.").convert(
        {"parts": [{"size": 1, **part}]}, Whole
    )


def test_null_counts_as_absent_and_unknown_keys_are_ignored():
    assert read(name=None, tags=None, later=[1], **{"\ud800": 1}) == Whole((Part(1),))


def test_a_public_key_is_read_as_one_and_written_as_text():
    (part,) = read(signer=DIGEST).parts
    assert part.signer.fingerprint == PublicKey(DIGEST).fingerprint
    assert part.to_json()["signer"] == DIGEST


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ({"size": None}, "'size' is missing"),
        ({"size": True}, "'size' is not a whole number"),
        ({"size": 1.0}, "'size' is not a whole number"),
        ({"size": "1"}, "'size' is not a whole number"),
        ({"size": -1}, "'size' is not a whole number from 0"),
        ({"name": "leftover"}, "'name' is not a side"),
        ({"name": "upright"}, "'name' is not a side"),
        ({"sha256": f"{DIGEST}\n"}, "'sha256' is not 64 hexadecimal digits"),
        ({"signer": DIGEST.upper()}, "'signer' is not 64 hexadecimal digits"),
        ({"signer": 1}, "'signer' is not 64 hexadecimal digits"),
        ({"tags": "a"}, "'tags' is not a list"),
        ({"tags": ["a", None]}, "'tags[1]' is not text"),
    ],
)
def test_a_wrong_value_is_refused_with_its_file_and_key(part, reason):
    with pytest.raises(InputError) as refusal:
        read(**part)
    assert str(refusal.value) == f"a.json is damaged: {reason}.\nMend it."


def test_invalid_unicode_in_place_of_a_number_is_refused_as_damage():
    with pytest.raises(InputError, match="damaged"):
        read(size="\ud800")


def test_endless_nesting_is_refused_as_damage():
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(InputError, match="damaged"):
        read(later=nested)


def test_a_mapping_keeps_keys_that_are_not_ascii():
    assert JsonReader("a.json").parse('{"café": 1, "no": null}', dict[str, int]) == {"café": 1}
