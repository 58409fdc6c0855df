"""The steps of a model's own tokenizer that the engine leaves out or does differently."""

import re
import unicodedata
from functools import cache

from veizik.model.gguf_header import Header

# Qwen's tokenizers all compose, but files from older converters don't record it.
_COMPOSING = ("qwen2", "qwen35")
# WordPiece takes a longer word as unknown, and the engine would spell it out.
_LONGEST_WORD = 100
_UNKNOWN_WORD = "\U0001d000"  # a symbol of Byzantine music, which no such vocabulary has
_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"
_IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"


def normalise(header: Header, text: str) -> str:
    """Bring text to the form that the model was trained on."""
    if has_word_pieces(header):
        lowercase = header.metadata.get("tokenizer.ggml.normalizer.lowercase", True)
        strip = header.metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase)
        return _for_word_pieces(text, strip_accents=strip)
    known = header.metadata.get("tokenizer.ggml.pre") in _COMPOSING
    composes = header.metadata.get("tokenizer.ggml.normalizer.nfc", known)
    return unicodedata.normalize("NFC", text) if composes else text


def has_word_pieces(header: Header) -> bool:
    return header.metadata.get("tokenizer.ggml.model") == "bert"


def _for_word_pieces(text: str, *, strip_accents: bool) -> str:
    """Strip accents as BERT does. The engine's way loses most of Korean, and Indic vowels."""
    text = re.sub("[\0-\b\v\f\x0e-\x1f\x7f-\x9f]", "", text)
    if strip_accents and not text.isascii():
        text = unicodedata.normalize("NFD", text)
        text = text.translate({ord(c): None for c in set(text) if unicodedata.category(c) == "Mn"})
    return _long_runs().sub(_without_long_words, text)


@cache
def _long_runs() -> re.Pattern[str]:
    letter = rf"[^\s{_ASCII_PUNCTUATION}{_IDEOGRAPHS}]"
    return re.compile(f"(?<!{letter}){letter}{{{_LONGEST_WORD + 1},}}")


def _without_long_words(run: re.Match[str]) -> str:
    marks = {ord(c): f" {c} " for c in set(run[0]) if unicodedata.category(c).startswith("P")}
    words = run[0].translate(marks).split()
    return " ".join(_UNKNOWN_WORD if len(word) > _LONGEST_WORD else word for word in words)
