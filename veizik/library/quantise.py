"""Quantises a GGUF file with a checked pack, in a child, so that Ctrl-C can stop it."""

from __future__ import annotations

import os
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from veizik.model.gguf_header import FILE_TYPES, join_headers, read_parts
from veizik.site import Site
from veizik.site.confinement import confinement
from veizik_base.platform.child import Child, python_access
from veizik_base.platform.files import replacing
from veizik_base.platform.hardware import default_threads
from veizik_base.platform.processes import python_command, python_environment
from veizik_base.report import Reporter
from veizik_installer.backends import NO_GPUS

if TYPE_CHECKING:
    from veizik.guard.engine import CheckedEngine

_NEED_IMPORTANCE_MATRIX = ("iq1", "iq2", "iq3_xxs", "q2_k_s")
TYPES = {
    name: number
    for number, name in FILE_TYPES.items()
    if not name.startswith(_NEED_IMPORTANCE_MATRIX)
}
_PROGRESS = re.compile(r"\[\s*(\d+)/\s*\d+\]")
_BUFFER_BYTES = 512 << 20


def quantise(
    site: Site, engine: CheckedEngine, source: Path, output: Path, type: str, reporter: Reporter
) -> None:
    parts = read_parts(source)
    tensors = len(join_headers(list(parts.values())).tensors)
    with (
        replacing(output.absolute()) as partial,
        closing(Child(confinement(site, python_access(engine.installed.path, partial)))) as child,
        reporter.task(f"Quantising to {type}", tensors, "tensors") as progress,
    ):

        def on_line(line: str) -> None:
            if found := _PROGRESS.match(line):
                progress(int(found.group(1)))

        given = child.give({part.name: part for part in parts})
        paths = (engine.bindings, engine.binaries, given, partial)
        child.start(
            python_command(_in_child, *paths, type, default_threads()),
            NO_GPUS | python_environment(engine.binaries),
            on_line,
        )
        child.wait()
        if child.exit_code != 0:
            raise child.failure(f"quantising {source.name}")


def _in_child(
    bindings: str, binaries: str, source: str, output: str, kind: str, threads: str
) -> int:
    import ctypes

    from veizik.guard.bindings import import_from

    llama_cpp = import_from(Path(bindings), Path(binaries))
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(0), None)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = TYPES[kind], int(threads)
    settings.allow_requantize, settings.max_buf_size = True, _BUFFER_BYTES
    paths = os.fsencode(source), os.fsencode(output)
    return int(llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)))
