"""Reads the administrator's policy.toml, and refuses the engines and models that it forbids."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from veizik.site.folders import POLICY_FILE
from veizik.site.spelling import plain_name
from veizik.site.toml_file import TomlError, parse_toml
from veizik_base.errors import InputError, NotAllowedError, UsageError
from veizik_base.files import read_text
from veizik_base.hints import Hint, InstallCommand, LicenceCommand, run
from veizik_installer.store import CHANNEL, STABLE, Installed
from veizik_manifests.manifest import VERSION

_MAX_BYTES = 1 << 16
_ASK = "Ask this machine's administrator"
FOLLOW_POLICY = run(InstallCommand("install"), ", which follows the policy.")


def _text(pattern: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _names(value: object) -> bool:
    return isinstance(value, list) and all(map(_text(r"\S(.*\S)?"), value))


_FLAG = (lambda value: isinstance(value, bool), "true or false, with no quotes")
# Each key's test, and what it must be.
_RULES: dict[str, tuple[Callable[[object], bool], str]] = {
    "source": (
        _text(r"/.*|(github:|https?://|file://).+"),
        "github:OWNER/REPO, an https:// address or a folder's full path, in quotes",
    ),
    "root_sha256": (_text(r"[0-9a-fA-F]{64}"), "64 hexadecimal digits in quotes"),
    "channel": (_text(CHANNEL.pattern), 'a name in lower case, such as "stable"'),
    "version": (_text(VERSION.pattern), 'three numbers in quotes, such as "1.2.0"'),
    "models": (_names, 'a list of names, such as ["qwen35_4b"]'),
    "allow_import": _FLAG,
    "require_sandbox": _FLAG,
    "syslog": _FLAG,
}


class Policy(Struct, frozen=True, kw_only=True):
    """A key that is None forbids nothing."""

    path: Path | None = None  # None on a machine that has no policy
    source: str | None = None
    root_sha256: str | None = None
    channel: str | None = None
    version: str | None = None
    models: tuple[str, ...] | None = None
    allow_import: bool = True
    require_sandbox: bool = False
    syslog: bool = False

    @classmethod
    def read(cls) -> Policy:
        """Raise InputError if the file can't be read, and UsageError if a line is wrong."""
        try:
            POLICY_FILE.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except OSError:
            pass  # A closed folder may hold a policy, so reading it must be tried, and fail.
        text = _read_file()
        try:
            values = parse_toml(text)
        except TomlError as cause:
            raise _wrong(cause.line, cause.reason) from cause
        rules = {key: _checked(key, value, text) for key, value in values.items()}
        return cls(path=POLICY_FILE, **rules)

    def to_json(self) -> dict[str, Any] | None:
        return asdict(self) if self.path else None

    def summary(self) -> str:
        texts = {"source": self.source, "channel": self.channel, "version": self.version}
        rules = [f"{key} {value}" for key, value in texts.items() if value]
        if self.root_sha256:
            rules.append(f"root {self.root_sha256[:12]}")
        if self.models is not None:
            rules.append(f"models {', '.join(self.models) or 'none'}")
        if not self.allow_import:
            rules.append("no imports")
        if self.require_sandbox:
            rules.append("the sandbox stays on")
        if self.syslog:
            rules.append("starts go to syslog")
        return f"{POLICY_FILE}: {'; '.join(rules) or 'no rules'}"

    @property
    def version_notice(self) -> str:
        return f"The policy in {POLICY_FILE} requires engine {self.version}. {_ASK} about that."

    def choose(self, key: str, asked: str | None) -> str | None:
        """Return the policy's value for `key`, or else `asked`. Refuse if the two differ."""
        required = self._value(key)
        if required and asked is not None and asked != required:
            raise _refusal(
                f"requires {key} {required}, not {asked}",
                f"Leave out --{key.replace('_', '-')}, and the policy's value is used.",
            )
        return required or asked

    def require_engine(self, installed: Installed) -> None:
        """Raise NotAllowedError unless this engine may run.

        One from another mirror of the required root may run, and so may one that follows stable.
        """
        self._require_publisher(installed)
        self._require("version", installed.pack.version)

    def _require_publisher(self, installed: Installed) -> None:
        self._require("root_sha256", installed.root_sha256)
        if not self.root_sha256:
            self._require("source", installed.source)
        if installed.channel != STABLE:
            self._require("channel", installed.channel)

    def require_source(self, installed: Installed) -> None:
        """Raise NotAllowedError unless this install may fetch from its source and channel."""
        for key in ("root_sha256", "source", "channel"):
            self._require(key, getattr(installed, key))

    def require_rollback(self, installed: Installed, version: str) -> None:
        self._require_publisher(installed)
        if self.version not in (None, version):
            raise _refusal(f"requires version {self.version}, so it can't go back to {version}")

    def allows(self, names: Iterable[str]) -> bool:
        """Return whether a model that has these names may be used."""
        wanted = set(map(plain_name, names))
        return self.models is None or not wanted.isdisjoint(map(plain_name, self.models))

    def require_model(self, key: str, other_names: Iterable[str] = ()) -> None:
        if not self.allows([key, *other_names]):
            raise _refusal(
                f"does not allow the model {key}",
                f"It allows {', '.join(self.models or ()) or 'none'}. {_ASK} for others.",
            )

    def require_imports(self, hint: str = "") -> None:
        if not self.allow_import:
            raise _refusal("allows only the catalogue's weights", hint)

    def require_confinement(self, *, sandbox: bool) -> None:
        """Raise NotAllowedError if config.toml has turned off a sandbox that must stay on."""
        if self.require_sandbox and not sandbox:
            raise _refusal("requires the sandbox", "Remove `sandbox = false` from config.toml.")

    def require_own_engine(self) -> None:
        """Raise NotAllowedError unless this machine may sign an engine for itself."""
        if self.source or self.root_sha256 or self.version:
            raise _refusal(
                "requires a publisher's engine, so quickstart can't make one",
                run(
                    InstallCommand("install"),
                    Hint(" to get that, and then ", LicenceCommand("activate"), "."),
                ),
            )

    def _value(self, key: str) -> str | None:
        """Return a key's value, with the source in the form that an install records."""
        value: str | None = getattr(self, key)
        if key != "source" or value is None:
            return value
        from veizik_installer.addresses import normalise

        try:
            return normalise(value)
        except UsageError as cause:
            raise _wrong(_line_of(key, _read_file()), cause.message.rstrip(".")) from cause

    def _require(self, key: str, installed: str) -> None:
        if getattr(self, key) in (None, installed):
            return
        if (required := self._value(key)) != installed:
            raise _refusal(
                f"requires {key} {required}, and the installed engine has {installed}",
                FOLLOW_POLICY,
            )


def _refusal(reason: str, hint: str = "") -> NotAllowedError:
    return NotAllowedError(
        f"The policy in {POLICY_FILE} {reason}.", hint or f"{_ASK} if you need that."
    )


def _read_file() -> str:
    try:
        if POLICY_FILE.exists() and not POLICY_FILE.is_file():  # Opening a pipe would never end.
            raise InputError(f"The policy {POLICY_FILE} is not a file.")
        return read_text(POLICY_FILE, "policy", _MAX_BYTES)
    except (InputError, OSError) as cause:
        unread = f"Could not read the policy {POLICY_FILE}: {getattr(cause, 'strerror', '')}."
        raise InputError(
            cause.message if isinstance(cause, InputError) else unread,
            f"{_ASK} to make it a text file that every account can read.",
        ) from cause


def _checked(key: str, value: Any, text: str) -> Any:
    """Return the value in the form in which it is compared. Raise UsageError if it is wrong."""
    if key not in _RULES:
        known = ", ".join(_RULES)
        raise _wrong(_line_of(key, text), f"there is no key {key[:60]!r}; the keys are {known}")
    is_valid, form = _RULES[key]
    if not is_valid(value):
        raise _wrong(_line_of(key, text), f"{key} must be {form}")
    if key == "root_sha256":
        return value.lower()
    return tuple(value) if key == "models" else value


def _line_of(key: str, text: str) -> int:
    """Return the line that sets a top-level key, which tomllib does not tell."""
    found = re.search(rf"""(?m)^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text)
    return text.count("\n", 0, found.start() if found else 0) + 1


def _wrong(line: int, reason: str) -> UsageError:
    return UsageError(f"{POLICY_FILE}, line {line}: {reason}.", f"{_ASK} to correct that line.")
