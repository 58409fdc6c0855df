"""Converts a byte-level BPE tokenizer and its chat template, or a WordPiece one, to GGUF keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from gguf import TokenType
from msgspec import field

from veizik.library.convert.bert import document_offset
from veizik.library.convert.checkpoint import Checkpoint
from veizik.library.convert.config import USE_OTHER_CONVERTER
from veizik.library.convert.inputs import TEXT_LIMIT, read_file, reader_of
from veizik.library.convert.metadata import Metadata
from veizik_base.errors import InputError
from veizik_base.files import read_text
from veizik_base.schema import Natural, Schema, matching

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
_TokenId = Annotated[str, matching(r"[0-9]{1,10}", "keyed by token numbers")]


class _Token(Schema, frozen=True):
    content: str
    special: bool = False


class _AddedToken(_Token, frozen=True, kw_only=True):
    id: Natural


class _Step(Schema, frozen=True):
    """One stage of a tokenizer, or a step of one. Each type of step has a few of these keys."""

    type: str
    normalizers: list[_Step] | None = None
    pretokenizers: list[_Step] | None = None
    processors: list[_Step] | None = None
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    behavior: str = ""
    invert: bool = False
    pattern: dict[str, str] = field(default_factory=dict)
    single: tuple[dict[str, Any], ...] = ()
    lowercase: bool = True
    strip_accents: bool | None = None


class _Model(Schema, frozen=True):
    vocab: dict[str, Natural] | list[Any]  # A Unigram model has a list.
    type: str = "BPE"
    merges: tuple[str | list[str], ...] = ()  # each is "left right", or a pair
    continuing_subword_prefix: str = ""


class Tokenizer(Schema, frozen=True):
    """The contents of tokenizer.json."""

    model: _Model
    added_tokens: tuple[_AddedToken, ...] = ()
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _NamedTemplate(Schema, frozen=True):
    name: str
    template: str


class Settings(Schema, frozen=True):
    """The contents of tokenizer_config.json."""

    added_tokens_decoder: dict[_TokenId, _Token] = field(default_factory=dict)
    bos_token: str | _Token = ""
    eos_token: str | _Token = ""
    unk_token: str | _Token = ""
    sep_token: str | _Token = ""
    pad_token: str | _Token = ""
    cls_token: str | _Token = ""
    mask_token: str | _Token = ""
    add_bos_token: bool = False
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    chat_template: str | list[_NamedTemplate] = ""

    def token(self, role: str) -> str:
        token: str | _Token = getattr(self, f"{role}_token")
        return token if isinstance(token, str) else token.content


def describe_vocabulary(checkpoint: Checkpoint) -> Metadata:
    (tokenizer, settings), config = _read(checkpoint), checkpoint.config
    values = describe_tokenizer(tokenizer, settings, config.shape["vocab_size"], config.token_ids)
    if config.architecture == "llama" and settings.add_prefix_space is not None:
        values["tokenizer.ggml.add_space_prefix"] = settings.add_prefix_space
    if template := _chat_template(checkpoint, settings):
        values["tokenizer.chat_template"] = template
    return values


def describe_tokenizer(
    tokenizer: Tokenizer, settings: Settings, size: int, token_ids: Mapping[str, int]
) -> Metadata:
    """Return the tokenizer's GGUF keys.

    `size` is the model's number of embeddings. `token_ids` gives the special tokens that `settings`
    does not name.
    """
    values: Metadata = {"model": "gpt2", "pre": _splitter(tokenizer)}
    added = _added_tokens(tokenizer, settings)
    values["tokens"], values["token_type"] = _tokens(tokenizer, added, size)
    if not (merges := tokenizer.model.merges):
        raise _unknown("it has no 'merges'")
    values["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    by_text = {token.content: number for number, token in added.items()}
    for role, name in _ROLES.items():
        number = by_text.get(settings.token(role), token_ids.get(role, -1))
        if 0 <= number < size:
            values[f"{name}_token_id"] = number
    values |= _start_and_end_tokens(tokenizer, settings)
    if _normalises(tokenizer):
        values["normalizer.nfc"] = True
    if settings.clean_up_tokenization_spaces is not None:
        values["clean_spaces"] = settings.clean_up_tokenization_spaces
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def describe_word_pieces(checkpoint: Checkpoint) -> Metadata:
    """Return the GGUF keys of BERT's tokenizer."""
    (tokenizer, settings), shape = _read(checkpoint), checkpoint.config.shape
    normaliser, splitter = tokenizer.normalizer or _Step(""), tokenizer.pre_tokenizer or _Step("")
    found = normaliser.type, splitter.type, tokenizer.model.continuing_subword_prefix
    if found != ("BertNormalizer", "BertPreTokenizer", "##"):
        raise _unknown("it is not BERT's WordPiece")
    tokens, types = _tokens(tokenizer, _added_tokens(tokenizer, settings), shape["vocab_size"])
    values: Metadata = {"model": "bert", "token_type_count": shape["type_vocab_size"]}
    for role, name in (*_ROLES.items(), ("mask", "mask")):
        source = {"bos": "cls", "eos": "sep"}.get(role, role)
        text = settings.token(source) or f"[{source.upper()}]"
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
    lowercase = normaliser.lowercase if settings.do_lower_case is None else settings.do_lower_case
    strips = (settings.strip_accents, normaliser.strip_accents, lowercase)
    values |= {
        "tokens": tokens + copies,
        "token_type": types + [int(TokenType.UNUSED)] * len(copies),
        "normalizer.lowercase": lowercase or "do_lower_case" in shape,
        "normalizer.strip_accents": next(it for it in strips if it is not None),
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,  # The end token, which is the separator, already parts a pair.
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _unknown(what: str) -> InputError:
    return InputError(f"The checkpoint's tokenizer is unknown: {what}.", USE_OTHER_CONVERTER)


def _read(checkpoint: Checkpoint) -> tuple[Tokenizer, Settings]:
    reader = reader_of(path := checkpoint.folder / "tokenizer.json")
    stored = reader.decode(read_file(path))
    tokenizer = reader.convert(stored, Tokenizer)
    if len(tokenizer.model.vocab) < len(stored["model"]["vocab"]):  # `convert` skips such keys.
        reader.fail("a token in 'vocab' has no number, or is not valid Unicode")
    return tokenizer, checkpoint.json("tokenizer_config.json", Settings)


def _steps(stage: _Step | None) -> list[_Step]:
    """Return the steps of a tokenizer's stage, which may be absent, one step or a sequence."""
    if stage and stage.type == "Sequence":
        return stage.normalizers or stage.pretokenizers or stage.processors or []
    return [stage] if stage else []


def _splitter(tokenizer: Tokenizer) -> str:
    if tokenizer.model.type != "BPE":
        raise _unknown("it is not byte-level BPE")
    steps = tuple(map(_describe_step, _steps(tokenizer.pre_tokenizer)))
    if steps not in _SPLITTERS:
        raise _unknown("it splits text in a way that neither Qwen nor SmolLM2 does")
    return _SPLITTERS[steps]


def _describe_step(step: _Step) -> str:
    match step.type:
        case "Digits" if step.individual_digits:
            return "digits"
        case "ByteLevel" if not step.add_prefix_space:
            return "words" if step.use_regex else "bytes"
        case "Split" if step.behavior == "Isolated" and not step.invert:
            return step.pattern.get("Regex", "")
    return ""


def _normalises(tokenizer: Tokenizer) -> bool:
    kinds = {step.type for step in _steps(tokenizer.normalizer)}
    if other := kinds - {"NFC"}:
        raise _unknown(f"it normalises text with {min(other)[:100]}")
    return bool(kinds)


def _added_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[int, _Token]:
    # transformers also adds tokens that only tokenizer_config.json lists.
    listed = {int(number): token for number, token in settings.added_tokens_decoder.items()}
    return {token.id: token for token in tokenizer.added_tokens} | listed


def _tokens(
    tokenizer: Tokenizer, added: Mapping[int, _Token], size: int
) -> tuple[list[str], list[int]]:
    if not isinstance(plain := tokenizer.model.vocab, dict) or not plain:
        raise _unknown("its 'vocab' does not map tokens to numbers")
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
        text = tokens[number] = token.content
        control = token.special or (text.startswith("<|") and text.endswith("|>"))
        types[number] = int(TokenType.CONTROL if control else TokenType.USER_DEFINED)
    tokens = [text or f"[PAD{number}]" for number, text in enumerate(tokens)]
    if len(set(tokens)) < size:  # The engine would abort.
        repeated = Counter(tokens).most_common(1)[0][0]
        raise InputError(
            f"The checkpoint's tokenizer gives {repeated[:100]!r} more than one number.",
            _OWN_TOKENIZER,
        )
    return tokens, types


def _start_and_end_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[str, bool]:
    """Return whether a text gets a start and an end token. tokenizer.json overrides `settings`."""
    first, last = settings.add_bos_token, settings.add_eos_token
    steps = _steps(tokenizer.post_processor)
    if any(step.type == "ByteLevel" for step in steps):
        first = last = False
    for step in steps:
        if len(step.single) > 1:
            first, last = "SpecialToken" in step.single[0], "SpecialToken" in step.single[-1]
    return {"add_bos_token": first} | ({} if last is None else {"add_eos_token": last})


def _chat_template(checkpoint: Checkpoint, settings: Settings) -> str:
    if path := checkpoint.file("chat_template.jinja"):
        return read_text(path, "chat template", TEXT_LIMIT)
    if checkpoint.file("chat_template.json"):
        settings = checkpoint.json("chat_template.json", Settings)
    if isinstance(settings.chat_template, list):
        return {it.name: it.template for it in settings.chat_template}.get("default", "")
    return settings.chat_template
