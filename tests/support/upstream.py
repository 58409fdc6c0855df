"""Our own engine build, laid out and served as llama.cpp's releases are.

As in llama.cpp's release workflow, the archive is one flat folder with link chains, versioned
sonames, a CPU module for each kind of CPU, OpenSSL from the system, and other tools.
"""

import hashlib
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.support.cli import SHARED_CACHE
from tests.support.github import GitHub, Reply
from tests.support.gpu_packs import VARIANTS
from tests.support.needs import unavailable
from veizik.vendor.packs import bindings, source_folder, stages, upstream
from veizik_base.report import SILENT

TOP = f"llama-{upstream.TAG}"
VERSIONED = [f"lib{name}.so" for name in ("ggml", "ggml-base", "llama", "llama-common", "mtmd")]
EXTRAS = {
    "llama-cli": "llama-server",
    "llama-connect": "llama-server",
    "ggml-rpc-server": "llama-server",
    "libllama-cli-impl.so": "libllama-server-impl.so",
    "libggml-rpc.so": f"libggml-cpu-{VARIANTS[0]}.so",
}


def patchelf(*arguments):
    if not shutil.which("patchelf"):
        unavailable("patchelf is not installed")
    subprocess.run(["patchelf", *arguments], check=True)


def lay_out(folder, *more_stages):
    folder.mkdir(parents=True)
    for stage in (stages.cpu(True, VARIANTS), stages.core(), *more_stages):
        shutil.copytree(stages.build(stage, SHARED_CACHE, SILENT), folder, dirs_exist_ok=True)
    renames = [word for name in VERSIONED for word in ("--replace-needed", name, f"{name}.1")]
    patchelf(*renames, *folder.iterdir())
    openssl = ("--add-needed", "libssl.so.3", "--add-needed", "libcrypto.so.3")
    patchelf(*openssl, folder / "libllama-common.so")
    for name in VERSIONED:
        patchelf("--set-soname", f"{name}.1", folder / name)
        (folder / name).rename(folder / f"{name}.1.0.0")
        (folder / f"{name}.1").symlink_to(f"{name}.1.0.0")
        (folder / name).symlink_to(f"{name}.1")
    for name, original in EXTRAS.items():
        shutil.copy(folder / original, folder / name)
    shutil.copy(source_folder(SHARED_CACHE) / "vendor/llama.cpp/LICENSE", folder)
    return folder


def archive_of(folder, path=None):
    """Return the path and SHA-256 of an archive of `folder`."""
    path = Path(path or f"{folder}.tar.gz")
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        tar.add(folder, TOP)
    return path, hashlib.sha256(path.read_bytes()).hexdigest()


class Upstream(GitHub):
    """llama.cpp's release, and the archive that GitHub makes of the bindings' commit."""

    def __init__(self):
        super().__init__(upstream.REPOSITORY)
        self.release = self.add_release(upstream.TAG)
        source, data = source_folder(SHARED_CACHE), io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz") as tar:
            for name in ("LICENSE.md", "README.md", "llama_cpp"):
                tar.add(source / name, f"llama-cpp-python-{bindings.COMMIT}/{name}")
        self.bindings = data.getvalue()

    def _site(self, request):
        if request.path == f"/{bindings.REPOSITORY}/archive/{bindings.COMMIT}.tar.gz":
            return Reply(200, iter([self.bindings])) if self.bindings else Reply(404)
        return super()._site(request)
