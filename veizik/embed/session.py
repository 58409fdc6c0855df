"""Runs an embedding model or a reranker for one command."""

import threading
from collections.abc import Generator, Iterable
from contextlib import closing

from veizik.device.watcher import LeaseWatcher
from veizik.embed.embedder import Embedder, TextError, TooLongError, floats, run
from veizik.engine.memory.plan import GpuChoice, LoadOptions
from veizik.engine.server import Server, longest_context, require_context
from veizik.guard.verify import VerifiedModel
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.kinds import RERANK
from veizik_base.errors import UsageError
from veizik_base.report import Reporter

_TEXTS_AT_ONCE = 128  # Results are printed, and the lease is checked, after this many.


def load_options(
    verified: VerifiedModel,
    context: int | None = None,
    threads: int | None = None,
    gpu: GpuChoice = None,
) -> LoadOptions:
    context = context or min(
        verified.settings.context or DEFAULT_CONTEXT, longest_context(verified)
    )
    require_context(verified, context)
    return LoadOptions(context, threads=threads, gpu=gpu)


def embed_batches(
    verified: VerifiedModel,
    load: LoadOptions,
    batches: Iterable[list[str]],
    reporter: Reporter,
    *,
    noun: str,
    truncate: bool,
    dimensions: int | None,
) -> Generator[list[list[float]], None, None]:
    """Yield the texts' vectors in order, until the lease ends or a withdrawal is heard of.

    At a text that can't be embedded, raise UsageError, which calls it `noun` and gives its number.
    The vectors of all the texts before it have then been yielded.
    """
    lease = LeaseWatcher(
        verified.site, verified.engine.installed, verified.licensed_as, reporter.warn
    )
    with closing(lease), Server(verified, load, reporter=reporter) as server:
        threading.Thread(target=lease.watch, daemon=True).start()
        embedder, done = Embedder(server), 0
        if dimensions and dimensions > embedder.dimensions:
            raise UsageError(
                f"--dimensions {dimensions} is more than this model's {embedder.dimensions}.",
                "Give fewer, or leave it out.",
            )

        def vectors(texts: list[str]) -> list[list[float]]:
            steps = embedder.embed(texts, truncate=truncate, dimensions=dimensions)
            return list(map(floats, run(steps, server.call).vectors))

        for batch in batches:
            for start in range(0, len(batch), _TEXTS_AT_ONCE):
                texts = batch[start : start + _TEXTS_AT_ONCE]
                lease.require_running(verified.model)
                try:
                    yield vectors(texts)
                except TextError as error:
                    yield vectors(texts[: error.index])
                    larger = ", give a larger --context" * (
                        load.context < longest_context(verified)
                    )
                    shorten = f"Split it{larger}, or add --truncate to embed only its start."
                    raise UsageError(
                        f"{noun} {done + error.index + 1:,} {error.message}.",
                        shorten if isinstance(error, TooLongError) else "Leave it out.",
                    ) from None
                done += len(texts)


def match(
    verified: VerifiedModel, query: str, texts: list[str], gpu: GpuChoice, reporter: Reporter
) -> list[float]:
    """Return how well each text matches the query, by either kind of model."""
    with Server(verified, load_options(verified, gpu=gpu), reporter=reporter) as server:
        embedder = Embedder(server)
        if embedder.kind == RERANK:
            return run(embedder.rerank(query, texts), server.call).values
        asked, *others = map(floats, run(embedder.embed([query, *texts]), server.call).vectors)
        return [sum(a * b for a, b in zip(asked, other, strict=True)) for other in others]
