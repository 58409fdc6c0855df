import io
import shutil
import struct
import subprocess
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.needs import unavailable
from veizik.prompt.images import fitted_size, load_picture
from veizik.prompt.video import load_video
from veizik_base.errors import InputError, UsageError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
LOOK = ("run", "qwen36_35b_a3b", "Describe", "--tokens", 8, "--json")


def pixels(picture):
    return Image.open(io.BytesIO(picture.png))


def near(found, wanted):
    return all(abs(a - b) < 12 for a, b in zip(found, wanted, strict=True))


def flat(path, colour, size=(64, 64)):
    Image.new("RGB", size, colour).save(path)
    return path


@pytest.fixture
def clip(tmp_path):
    """Three seconds at 320 by 240."""
    if not shutil.which("ffmpeg"):
        unavailable("ffmpeg is not installed")
    path = tmp_path / "-mon film é.mp4"
    source = ("-f", "lavfi", "-i", "testsrc=duration=3:size=320x240:rate=10")
    subprocess.run(["ffmpeg", "-loglevel", "error", *source, "-c:v", "mpeg4", path], check=True)
    return path


@given(st.integers(1, 30_000), st.integers(1, 30_000), st.integers(1024, 1 << 24))
def test_fitted_size_is_whole_tokens_within_the_limit(width, height, limit):
    across, down = fitted_size(width, height, limit)
    assert (across % 32, down % 32) == (0, 0)
    assert 0 < across * down <= limit


def test_photo_is_turned_upright_by_its_exif(tmp_path):
    photo = Image.new("RGB", (128, 64), BLUE)
    photo.paste(RED, (0, 0, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned a quarter clockwise.
    photo.save(tmp_path / "photo.jpg", exif=exif)
    upright = pixels(load_picture(tmp_path / "photo.jpg", 1 << 20))
    assert upright.size == (64, 128)
    assert near(upright.getpixel((32, 16)), RED)


def test_photo_with_a_tag_of_the_wrong_type_is_still_turned(tmp_path):
    turned, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.new("RGB", (128, 64)).save(tmp_path / "photo.jpg", exif=exif)
    assert pixels(load_picture(tmp_path / "photo.jpg", 1 << 20)).size == (64, 128)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    photo, exif, path = Image.new("RGB", (64, 32), BLUE), Image.Exif(), tmp_path / f"a{suffix}"
    photo.paste(RED, (0, 0, 8, 8))
    exif[0x0112] = orientation
    photo.save(path, exif=exif)
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert pixels(load_picture(path, 1 << 20)).tobytes() == wanted.tobytes()


def test_damaged_avif_is_named_as_such(tmp_path):
    data = flat(tmp_path / "a.avif", RED).read_bytes()
    start = data.index(b"mdat") + 4
    with pytest.raises(InputError, match="damaged"):
        load_picture(data[:start] + bytes(len(data) - start), 1 << 20)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "seen"),
    [
        ("clear.png", "RGBA", (0, 0, 0, 0), WHITE),
        ("clear.webp", "RGBA", (0, 0, 0, 0), WHITE),
        ("plain.webp", "RGB", RED, RED),
        ("print.jpg", "CMYK", (0, 255, 255, 0), RED),
        ("deep.png", "I;16", 0x8000, (128, 128, 128)),
    ],
)
def test_pictures_as_people_have_them_become_plain_colour(tmp_path, name, mode, colour, seen):
    Image.new(mode, (64, 64), colour).save(tmp_path / name)
    assert near(pixels(load_picture(tmp_path / name, 1 << 20)).getpixel((5, 5)), seen)


@pytest.mark.parametrize("side", [13_000, 200_000])
def test_absurd_picture_is_refused_from_its_header(tmp_path, side):
    data = bytearray(flat(tmp_path / "small.png", RED).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="more than 150,000,000 pixels"):
        load_picture(bytes(data), 1 << 20)


def test_cut_or_foreign_file_is_named_as_such(tmp_path):
    Image.effect_noise((256, 256), 50).save(tmp_path / "noise.png")
    with pytest.raises(InputError, match="damaged"):
        load_picture((tmp_path / "noise.png").read_bytes()[:2000], 1 << 20)
    with pytest.raises(InputError, match="not in a known picture format"):
        load_picture(b"%!PS-Adobe-3.0 EPSF-3.0\n", 1 << 20)


def test_frames_in_a_folder_are_taken_in_the_order_of_their_numbers(tmp_path):
    flat(tmp_path / "frame10.png", BLUE)
    flat(tmp_path / "frame2.JPG", RED)
    (tmp_path / "._frame2.JPG").write_text("left by macOS")
    (first, red), (second, blue) = load_video(tmp_path, 2, 1 << 18)
    assert (first, second) == (0, 0.5)
    assert near(pixels(red).getpixel((0, 0)), RED)
    assert near(pixels(blue).getpixel((0, 0)), BLUE)


def test_video_limits_are_applied(clip):
    assert len(load_video(clip, 1, 1 << 18)) == 3
    frames = load_video(clip, 4, 128 * 96)
    assert [(frame.width, frame.height) for _, frame in frames] == [(128, 96)] * 12


def test_animation_is_sampled_by_time_and_bounded(tmp_path):
    frames = [Image.new("RGB", (32, 32), colour) for colour in (RED, BLUE)]
    frames[0].save(tmp_path / "a.gif", append_images=frames[1:], duration=5000, save_all=True)
    assert len(load_video(tmp_path / "a.gif", 1, 1024)) == 10
    with pytest.raises(UsageError, match="--video-fps"):
        load_video(tmp_path / "a.gif", 100, 1024)


def test_model_sees_each_image_at_the_size_asked_for(reader, tmp_path):
    red = flat(tmp_path / "red.webp", RED, (640, 640))
    blue = flat(tmp_path / "blue.png", BLUE, (640, 640))
    limit = ("--image-max-pixels", 64 * 64)
    whole = reader(*LOOK, "--image", red).json()
    small = reader(*LOOK, "--image", red, *limit).json()
    both = reader(*LOOK, "--image", red, "--image", blue, *limit).json()
    assert whole["prompt_tokens"] - small["prompt_tokens"] == 20 * 20 - 2 * 2
    assert both["prompt_tokens"] - small["prompt_tokens"] == 2 * 2 + 2  # and its two marks
    assert reader(*LOOK, "--image", blue).json()["text"] != whole["text"]


def test_run_with_a_video_starts_again_and_says_so(reader, clip, tmp_path):
    command = (*LOOK, "--video", clip, "--video-max-pixels", 4096, "--checkpoint-every", 2)
    first = reader(*command, "--out", tmp_path / "out").json()
    again = reader(*command, "--out", tmp_path / "out", "--resume")
    assert "starting from the beginning" in again.err
    assert again.json()["text"] == first["text"]
    assert reader(*command, "--video-fps", 1).json()["prompt_tokens"] < first["prompt_tokens"]


def test_unreadable_media_is_an_input_error(reader, clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[:300])
    assert "can't be decoded" in reader(*LOOK, "--video", clip, code=3).err
    assert "absent.jpg" in reader(*LOOK, "--image", tmp_path / "absent.jpg", code=3).err
