"""Asks the engine whether it can load a stranger's files, since only it knows every architecture.

A confined child lays the model out, but reads none of its tensors and generates nothing.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path

from veizik.guard.engine import check_engine
from veizik.site import Site
from veizik.site.confinement import confinement
from veizik_base.errors import InputError
from veizik_base.hints import Hint, InstallCommand
from veizik_base.platform.child import Child, python_access
from veizik_base.platform.processes import python_command, python_environment
from veizik_installer.backends import NO_GPUS

_REFUSED = 3


class UnloadableError(InputError):
    """The files are whole, but not in a form that this engine knows."""


def require_loadable(site: Site, model: Sequence[Path], projector: Sequence[Path] = ()) -> None:
    """Raise UnloadableError unless the engine loads a model's parts, with the projector if any."""
    engine = check_engine(site)
    with closing(Child(confinement(site, python_access(engine.installed.path)))) as child:
        given = [child.give({it.name: it for it in each}) for each in (model, projector) if each]
        command = python_command(_in_child, engine.bindings, engine.binaries, *given)
        child.start(command, NO_GPUS | python_environment(engine.binaries))
        child.wait()
        if child.exit_code == 0:
            return
        reasons = [line for line in child.log if "error" in line or "GGML_ASSERT" in line]
        if child.exit_code != _REFUSED and not any("GGML_ASSERT" in it for it in reasons):
            raise child.failure(f"reading {model[0].name}")
    reason = reasons[0].rpartition("error loading model: ")[2] if reasons else "it gives no reason"
    raise UnloadableError(
        f"The engine can't load {(projector or model)[0].name}: {reason.rstrip('.')}.",
        Hint("Use another GGUF file. A new architecture may need ", InstallCommand("update"), "."),
    )


def _in_child(bindings: str, binaries: str, model: str, projector: str = "") -> int:
    from veizik.guard.bindings import import_from

    llama = import_from(Path(bindings), Path(binaries))
    llama.llama_log_set(llama.llama_log_callback(0), None)
    settings = llama.llama_model_default_params()
    settings.no_alloc, settings.load_mode = True, llama.LLAMA_LOAD_MODE_NONE
    settings.n_gpu_layers = 0
    if not (loaded := llama.llama_model_load_from_file(os.fsencode(model), settings)):
        return _REFUSED
    if not projector:
        context = llama.llama_init_from_model(loaded, llama.llama_context_default_params())
        return 0 if context else _REFUSED
    mtmd = import_module("llama_cpp.mtmd_cpp")
    options = mtmd.mtmd_context_params_default()
    options.use_gpu = options.warmup = False
    return 0 if mtmd.mtmd_init_from_file(os.fsencode(projector), loaded, options) else _REFUSED
