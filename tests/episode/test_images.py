"""What a cell may give as `images`, and what the host accepts from it."""

import base64
import io
import sys

import pytest
from PIL import Image

from rlmenv.episode.guest import images
from rlmenv.episode.guest.image_headers import read_header
from rlmenv.episode.host import CellRequests
from rlmenv.episode.subcalls import Subcall, content_key


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def sent(source):
    [[encoded]] = images.encode_all([source])
    return base64.b64decode(encoded)


def grey_of(source):
    return Image.open(io.BytesIO(sent(source))).convert("L").getpixel((1, 1))


PNG = saved(Image.new("RGB", (30, 20)), "PNG")


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("png", "P", {}),
        ("gif", "L", {}),
        ("jpeg", "RGB", {"progressive": True, "comment": b"\xff\xc0" * 99}),
        ("webp", "RGB", {}),
        ("webp", "RGB", {"lossless": True}),
        ("webp", "RGBA", {}),
    ],
)
def test_the_four_formats_go_as_they_are(format, mode, options):
    data = saved(Image.new(mode, (301, 20)), format, **options)
    assert (sent(data), read_header(data)) == (data, (f"image/{format}", 301, 20))


def test_other_formats_and_sizes_are_converted_as_they_look():
    exif = Image.Exif()
    exif[0x112] = 6  # The camera was on its side.
    assert read_header(sent(saved(Image.new("L", (9000, 90)), "JPEG", exif=exif))) == ("image/jpeg", 20, 2000)
    assert read_header(sent(PNG + bytes(4_000_000))) == ("image/jpeg", 30, 20)
    assert grey_of(Image.new("RGBA", (9, 9))) == 255
    assert grey_of(saved(Image.new("I;16", (9, 9), 100 * 257), "TIFF")) == 100


@pytest.mark.parametrize("format", ["pdf", "tiff"])
def test_a_page_is_chosen_by_its_number(tmp_path, format):
    path = tmp_path / f"scan.{format}"
    Image.new("L", (200, 4)).save(path, save_all=True, append_images=[Image.new("L", (200, 4), 255)])
    assert [grey_of(f"{path}#page={page}") for page in (1, 2)] == [0, 255]
    for wrong in (path, f"{path}#page=0", f"{path}#page=3"):
        with pytest.raises(ValueError, match="#page=1 to #page=2"):
            sent(wrong)


@pytest.mark.parametrize(
    ("source", "problem"),
    [(b"text", "neither a PDF"), (b"%PDF-1.4", "cannot be sent"), (7, "not a int"), ([PNG] * 21, "up to 20 images")],
)
def test_what_is_no_image_is_refused(source, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        sent(source)


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[pdf\]"'):
        sent(b"%PDF-1.4")


def test_a_large_batch_is_sent_in_parts(monkeypatch):
    monkeypatch.setattr(images, "_REQUEST_CHARACTERS", 5)
    batch = [["aa", "a"], [], ["bb"], ["ccc"], ["ddd"]]
    assert [batch[part] for part in images.in_parts(batch)] == [batch[:3], [["ccc"]], [["ddd"]]]


def encoded(*files):
    return [[base64.b64encode(data).decode() for data in files]]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (lambda: {"images": [["input/a.png"]]}, "cannot be sent"),
        (lambda: {"images": encoded(b"\xff\xd8\xff\xe0")}, "cut short"),
        (lambda: {"images": encoded(PNG[:16] + bytes([1] * 8))}, "a side may have"),
        (lambda: {"images": encoded(PNG + bytes(3_750_000))}, "the limit is 3,750,000"),
        (lambda: {"images": encoded(*[PNG + bytes(3_100_000)] * 5)}, "15,000,000 bytes"),
        (lambda: {"images": encoded(PNG), "recursive": True}, "A child takes no images"),
    ],
)
async def test_the_host_holds_a_cell_to_the_limits(fields, problem):
    query = {"op": "query", "prompts": ["a"], "recursive": False, "batched": False}
    query |= dict.fromkeys(["model", "contexts", "output_schema"])
    assert problem in (await CellRequests("c", None, [], 1)(query | fields()))["raise"]["message"]


def test_a_call_with_no_images_has_the_key_that_traces_stored():
    assert Subcall("s", "c", "a").content_key() == content_key("a")
    assert Subcall("s", "c", "a", "m").content_key() == content_key("a", "m", False, None, None)
