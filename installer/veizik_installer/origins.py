"""Decides which source and root of trust an install uses."""

import logging
import re

from veizik_base.errors import IntegrityError, UnavailableError, UsageError
from veizik_installer.store import HOW_TO_INSTALL, Origin, Store

_LOG = logging.getLogger(__name__)


def read_digest(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise UsageError(
            "--root-sha256 must be 64 hexadecimal digits.", "Copy it again from your publisher."
        )
    return digest


def choose_origin(
    store: Store, source: str | None, digest: str | None, replacing: bool, default: Origin | None
) -> Origin:
    try:
        remembered = store.origin()
    except IntegrityError:
        if not (default or (source and digest)):
            raise
        remembered = None
    known = default if replacing and default and not (source or digest) else remembered or default
    if source is None:
        if known is None:
            raise UnavailableError("There is no source to install from.", HOW_TO_INSTALL)
        source = known.source
    if digest is None:
        if known is None:
            raise UsageError(
                "A new source needs --root-sha256.",
                "Ask the publisher for the digest; it must not come from the source itself.",
            )
        digest = known.root_sha256
    if remembered and digest != remembered.root_sha256 and not replacing:
        raise UsageError(
            f"This machine installs from {remembered.source}, which has another root of trust "
            f"({remembered.root_sha256}).",
            "To change publisher, add --replace-source. The old engine and activation are kept.",
        )
    _LOG.debug("The source is %s, and its root must have SHA-256 %s.", source, digest)
    return Origin(source, digest)
