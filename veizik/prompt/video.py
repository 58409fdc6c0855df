"""Loads a video file or a folder of frames as pictures."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from PIL import ImageSequence

from veizik.prompt.images import MAX_SOURCE_PIXELS, Picture, load_picture, open_image, to_picture
from veizik_base.errors import InputError, MachineError, UsageError

MAX_FRAMES = 768  # The most that Qwen was trained on.
_FRAME_SUFFIX = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|avif|ppm)", re.IGNORECASE)
_ANIMATION_SUFFIXES = {".gif", ".webp", ".png", ".apng"}
# Containers only: a playlist could send ffmpeg to other files.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,h264,hevc,yuv4mpegpipe"


def load_video(path: Path, fps: float, max_pixels: int) -> list[tuple[float, Picture]]:
    """Return each frame with its time. A folder's frames are all used, `fps` to a second."""
    if path.is_dir():
        files = _frame_files(path)
        _check_frame_count(len(files), path, "Remove some frames.")
        frames = [load_picture(file, max_pixels, "frame") for file in files]
    elif not path.is_file():
        raise InputError(f"There is no video at {path}.", "Name a file or a folder of frames.")
    elif path.suffix.lower() in _ANIMATION_SUFFIXES:
        frames = list(islice(_animation_frames(path, fps, max_pixels), MAX_FRAMES + 1))
        _check_frame_count(len(frames), path, "Lower --video-fps.")
    else:
        frames = _ffmpeg_frames(path, fps, max_pixels)
    if not frames:
        raise InputError(f"{path} holds no frames.", "Name a video, or a folder of pictures.")
    return [(number / fps, frame) for number, frame in enumerate(frames)]


def _frame_files(folder: Path) -> list[Path]:
    def natural(file: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", file.name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    visible = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted((file for file in visible if _FRAME_SUFFIX.fullmatch(file.suffix)), key=natural)


def _animation_frames(path: Path, fps: float, max_pixels: int) -> Iterator[Picture]:
    with open_image(path, "video") as image:
        taken, shown_until = 0, 0.0
        for frame in ImageSequence.Iterator(image):
            frame.load()
            shown_until += (frame.info.get("duration") or 100) / 1000
            while taken / fps < shown_until - 1e-6:
                taken += 1
                yield to_picture(frame, max_pixels)


def _ffmpeg_frames(path: Path, fps: float, max_pixels: int) -> list[Picture]:
    ffmpeg = shutil.which("ffmpeg")
    if ffmpeg is None:
        raise MachineError(
            "Reading a video file needs ffmpeg.",
            "Install it (Debian, Ubuntu: sudo apt install ffmpeg), or name a folder of frames.",
        )
    shrink = f"min(1,sqrt({max_pixels}/(iw*ih)))"
    with tempfile.TemporaryDirectory(prefix="veizik-frames-") as folder:
        done = subprocess.run(
            [
                *(ffmpeg, "-nostdin", "-loglevel", "error", "-max_pixels", str(MAX_SOURCE_PIXELS)),
                *("-protocol_whitelist", "file", "-format_whitelist", _CONTAINERS),
                *("-i", f"file:{path.absolute()}", "-an", "-frames:v", str(MAX_FRAMES + 1)),
                "-vf",
                f"fps={fps}:eof_action=pass,scale='ceil(iw*{shrink})':'ceil(ih*{shrink})'",
                "%d.bmp",
            ],
            cwd=folder,
            capture_output=True,
            check=False,
        )
        if done.returncode != 0:
            *_, reason = done.stderr.decode(errors="replace").strip().splitlines() or ["no reason"]
            raise InputError(
                f"The video {path} can't be decoded: {reason}", "Save it as MP4 and try again."
            )
        files = _frame_files(Path(folder))
        _check_frame_count(len(files), path, "Lower --video-fps, or shorten the video.")
        return [load_picture(file, max_pixels, "frame") for file in files]


def _check_frame_count(frames: int, path: Path, remedy: str) -> None:
    if frames > MAX_FRAMES:
        raise UsageError(f"{path} gives more than {MAX_FRAMES} frames.", remedy)
