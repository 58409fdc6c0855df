"""How files are named on each operating system, which need not be the one that veizik runs on."""

import re
import sys

from msgspec import Struct


class Layout(Struct, frozen=True, kw_only=True):
    system: str
    server: str  # in an engine's `bin`
    prefix: str  # This and the suffix enclose a library's name.
    suffix: str
    runtimes: str  # matches a pack's libraries that are not llama.cpp's
    vulkan_loader: str
    client: str  # in a client's folder
    client_suffix: str  # of its archive
    install_script: str
    # Commands that run it: from an address, from a path, and in its folder if its digest is right.
    run_fetched: str
    run_local: str
    run_checked: str
    post_json: str  # a command for the usual shell
    key_option: str  # adds the API key in the variable KEY to that command
    forbidden: str  # matches the characters that make a file's name unusable

    def library(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    def module(self, backend: str) -> str:
        return self.library(f"ggml-{backend}")

    def file_name(self, name: str) -> str:
        """Return `name` with each character that a file can't have there written as in a URL."""
        return re.sub(self.forbidden, lambda found: f"%{ord(found[0]):02X}", name)


LINUX = Layout(
    system="Linux",
    server="llama-server",
    prefix="lib",
    suffix=".so",
    runtimes=r"libgomp\.so.*",
    vulkan_loader="libvulkan.so.1",
    client="bin/veizik",
    client_suffix="tar.gz",
    install_script="install.sh",
    run_fetched="curl -fsSL {} | sh",
    run_local="sh {}",
    run_checked="echo '{sha256}  install.sh' | sha256sum -c && sh install.sh",
    post_json="curl {url}{key} -H 'Content-Type: application/json' -d {body}",
    key_option=' -H "Authorization: Bearer $KEY"',
    forbidden="/",
)
WINDOWS = Layout(
    system="Windows",
    server="llama-server.exe",
    prefix="",
    suffix=".dll",
    runtimes=r"(?!ggml|llama|mtmd).+\.dll",
    vulkan_loader="vulkan-1.dll",
    client="bin/veizik.exe",
    client_suffix="zip",
    install_script="install.ps1",
    run_fetched="irm {} | iex",
    run_local="powershell -ExecutionPolicy Bypass -File {}",
    run_checked="if ((Get-FileHash install.ps1).Hash -eq '{sha256}') "
    "{{ powershell -ExecutionPolicy Bypass -File install.ps1 }}",
    post_json="(irm {url}{key} -Method Post -ContentType application/json -Body {body}).choices",
    key_option=' -Headers @{Authorization = "Bearer $env:KEY"}',
    # Windows drops a last dot or space, and takes some names for devices.
    forbidden=r'(?i)[\x00-\x1f<>:"/\\|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$)).',
)
LAYOUTS = (LINUX, WINDOWS)
HERE = WINDOWS if sys.platform == "win32" else LINUX


def layout_of(platform: str) -> Layout:
    return WINDOWS if platform.startswith("windows-") else LINUX
