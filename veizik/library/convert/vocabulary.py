"""Converts a byte-level BPE tokenizer and its chat template, or a WordPiece one, to GGUF keys."""

from collections import Counter
from collections.abc import Mapping

from gguf import TokenType

from veizik.library.convert.bert import document_offset
from veizik.library.convert.checkpoint import Checkpoint
from veizik.library.convert.config import USE_OTHER_CONVERTER
from veizik.library.convert.inputs import TEXT_LIMIT
from veizik.library.convert.metadata import Metadata
from veizik_base.errors import InputError
from veizik_base.fields import Fields
from veizik_base.files import read_text

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN35_PATTERN = _CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES
# Some releases of transformers put this older pattern in place when they save a Qwen3.5 tokenizer.
_QWEN2_PATTERN = _CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES
# The engine can't be given a pattern. It has its own for each of these names.
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("digits", "words"): "smollm",
    (QWEN35_PATTERN, "bytes"): "qwen35",
    (_QWEN2_PATTERN, "bytes"): "qwen2",
}
# transformers' name for each special token's role, and GGUF's (which is misspelt for "sep").
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_OWN_TOKENIZER = "Use the tokenizer files that were published with these weights."


def describe_vocabulary(checkpoint: Checkpoint) -> Metadata:
    tokenizer = checkpoint.json("tokenizer.json")
    settings = checkpoint.json("tokenizer_config.json")
    values = describe_tokenizer(
        tokenizer, settings, checkpoint.config.shape["vocab_size"], checkpoint.config.token_ids
    )
    if checkpoint.config.architecture == "llama" and settings.has("add_prefix_space"):
        values["tokenizer.ggml.add_space_prefix"] = settings.flag("add_prefix_space")
    if template := _chat_template(checkpoint, settings):
        values["tokenizer.chat_template"] = template
    return values


def describe_tokenizer(
    tokenizer: Fields, settings: Fields, size: int, token_ids: Mapping[str, int]
) -> Metadata:
    """Return the tokenizer's GGUF keys.

    `size` is the model's number of embeddings. `token_ids` gives the special tokens that `settings`
    does not name.
    """
    values: Metadata = {"model": "gpt2", "pre": _splitter(tokenizer)}
    added = _added_tokens(tokenizer, settings)
    values["tokens"], values["token_type"] = _tokens(tokenizer, added, size)
    values["merges"] = _merges(tokenizer.child("model"))
    by_text = {token.text("content"): number for number, token in added.items()}
    for role, name in _ROLES.items():
        number = by_text.get(_token_text(settings, f"{role}_token"), token_ids.get(role, -1))
        if 0 <= number < size:
            values[f"{name}_token_id"] = number
    values |= _start_and_end_tokens(tokenizer, settings)
    if _normalises(tokenizer):
        values["normalizer.nfc"] = True
    if settings.has("clean_up_tokenization_spaces"):
        values["clean_spaces"] = settings.flag("clean_up_tokenization_spaces")
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def describe_word_pieces(checkpoint: Checkpoint) -> Metadata:
    """Return the GGUF keys of BERT's tokenizer."""
    tokenizer, shape = checkpoint.json("tokenizer.json"), checkpoint.config.shape
    settings, normaliser = checkpoint.json("tokenizer_config.json"), tokenizer.child("normalizer")
    stages = normaliser.text("type", ""), tokenizer.child("pre_tokenizer").text("type", "")
    prefix = tokenizer.child("model").text("continuing_subword_prefix", "")
    if stages != ("BertNormalizer", "BertPreTokenizer") or prefix != "##":
        raise _unknown("it is not BERT's WordPiece")
    tokens, types = _tokens(tokenizer, _added_tokens(tokenizer, settings), shape["vocab_size"])
    values: Metadata = {"model": "bert", "token_type_count": shape["type_vocab_size"]}
    for role, name in (*_ROLES.items(), ("mask", "mask")):
        source = {"bos": "cls", "eos": "sep"}.get(role, role)
        text = _token_text(settings, f"{source}_token") or f"[{source.upper()}]"
        if text not in tokens:
            raise _unknown(f"it has no token {text[:100]}")
        values[f"{name}_token_id"] = tokens.index(text)
    # The engine marks the piece that starts a word, where WordPiece marks those that continue one.
    tokens = [
        text
        if kind != TokenType.NORMAL
        else text[2:]
        if text[2:] and text[:2] == "##"
        else f"▁{text}"
        for text, kind in zip(tokens, types, strict=True)
    ]
    if len(set(tokens)) < len(tokens):
        raise _unknown("two of its tokens would be one and the same to the engine")
    # No text gives these names, since the engine splits words at spaces.
    copies = [f"second {number}" for number in range(document_offset(checkpoint.config))]
    lowercase = settings.flag("do_lower_case", normaliser.flag("lowercase", True))
    values |= {
        "tokens": tokens + copies,
        "token_type": types + [int(TokenType.UNUSED)] * len(copies),
        "normalizer.lowercase": lowercase or "do_lower_case" in shape,
        "normalizer.strip_accents": settings.flag(
            "strip_accents", normaliser.flag("strip_accents", lowercase)
        ),
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,  # The end token, which is the separator, already parts a pair.
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _unknown(what: str) -> InputError:
    return InputError(f"The checkpoint's tokenizer is unknown: {what}.", USE_OTHER_CONVERTER)


def _steps(tokenizer: Fields, stage: str, list_key: str) -> list[Fields]:
    """Return the steps of a tokenizer's stage, which may be absent, one step or a sequence."""
    step = tokenizer.child(stage)
    return step.children(list_key) if step.has(list_key) else [step] if step.raw else []


def _splitter(tokenizer: Fields) -> str:
    if tokenizer.child("model").text("type", "BPE") != "BPE":
        raise _unknown("it is not byte-level BPE")
    steps = tuple(map(_describe_step, _steps(tokenizer, "pre_tokenizer", "pretokenizers")))
    if steps not in _SPLITTERS:
        raise _unknown("it splits text in a way that neither Qwen nor SmolLM2 does")
    return _SPLITTERS[steps]


def _describe_step(step: Fields) -> str:
    match step.text("type"):
        case "Digits" if step.flag("individual_digits", False):
            return "digits"
        case "ByteLevel" if not step.flag("add_prefix_space", False):
            return "words" if step.flag("use_regex", True) else "bytes"
        case "Split" if step.text("behavior") == "Isolated" and not step.flag("invert", False):
            return step.child("pattern").text("Regex", "")
    return ""


def _normalises(tokenizer: Fields) -> bool:
    kinds = {step.text("type") for step in _steps(tokenizer, "normalizer", "normalizers")}
    if other := kinds - {"NFC"}:
        raise _unknown(f"it normalises text with {min(other)[:100]}")
    return bool(kinds)


def _added_tokens(tokenizer: Fields, settings: Fields) -> dict[int, Fields]:
    added = {token.integer("id"): token for token in tokenizer.children("added_tokens")}
    # transformers also adds tokens that only tokenizer_config.json lists.
    listed = settings.child("added_tokens_decoder")
    for number in listed.raw:
        if not number.isdecimal() or len(number) > 10:
            listed.fail(f"{number[:100]!r} is not a token's number")
        added[int(number)] = listed.child(number)
    return added


def _token_text(settings: Fields, key: str) -> str:
    if isinstance(settings.raw.get(key), dict):
        return settings.child(key).text("content")
    return settings.text(key, "")


def _tokens(
    tokenizer: Fields, added: Mapping[int, Fields], size: int
) -> tuple[list[str], list[int]]:
    plain = tokenizer.child("model").child("vocab").raw
    if not plain or any(type(number) is not int or number < 0 for number in plain.values()):
        tokenizer.fail("'vocab' does not map tokens to numbers")
    if (needed := max((*plain.values(), *added)) + 1) > size:
        raise InputError(
            f"The checkpoint's tokenizer has {needed:,} tokens, but its model has only {size:,}.",
            _OWN_TOKENIZER,
        )
    # Models have spare embeddings, and the engine needs a distinct token for each.
    tokens, types = [""] * size, [int(TokenType.UNUSED)] * size
    normal = int(TokenType.NORMAL)
    for text, number in plain.items():
        tokens[number], types[number] = text, normal
    for number, token in added.items():
        text = token.text("content")
        control = token.flag("special", False) or (text.startswith("<|") and text.endswith("|>"))
        tokens[number] = text
        types[number] = int(TokenType.CONTROL if control else TokenType.USER_DEFINED)
    tokens = [text or f"[PAD{number}]" for number, text in enumerate(tokens)]
    if len(set(tokens)) < size:  # The engine would abort.
        repeated = Counter(tokens).most_common(1)[0][0]
        raise InputError(
            f"The checkpoint's tokenizer gives {repeated[:100]!r} more than one number.",
            _OWN_TOKENIZER,
        )
    return tokens, types


def _merges(model: Fields) -> list[str]:
    merges = model.raw.get("merges")
    if not isinstance(merges, list) or not merges:
        model.fail("it has no 'merges'")
    try:
        # Newer files hold pairs where older ones hold "left right".
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    except TypeError:
        model.fail("'merges' is not a list of pairs of tokens")


def _start_and_end_tokens(tokenizer: Fields, settings: Fields) -> dict[str, bool]:
    """Return whether a text gets a start and an end token. tokenizer.json overrides `settings`."""
    first, last = "add_bos_token", "add_eos_token"
    framing = {first: settings.flag(first, False)}
    if settings.has(last):
        framing[last] = settings.flag(last)
    for step in _steps(tokenizer, "post_processor", "processors"):
        if step.text("type") == "ByteLevel":
            framing = {first: False, last: False}
    for step in _steps(tokenizer, "post_processor", "processors"):
        if len(pieces := step.children("single")) > 1:
            framing = {first: pieces[0].has("SpecialToken"), last: pieces[-1].has("SpecialToken")}
    return framing


def _chat_template(checkpoint: Checkpoint, settings: Fields) -> str:
    if path := checkpoint.file("chat_template.jinja"):
        return read_text(path, "chat template", TEXT_LIMIT)
    if checkpoint.file("chat_template.json"):
        settings = checkpoint.json("chat_template.json")
    if isinstance(settings.raw.get("chat_template"), list):
        named = {one.text("name"): one for one in settings.children("chat_template")}
        return named["default"].text("template") if "default" in named else ""
    return settings.text("chat_template", "")
