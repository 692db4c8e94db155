"""Every hash has the value that the first release gave it, since traces and run folders store them."""

import math

import pytest

from rlmenv import context_sha256
from rlmenv.context import digest, digest_all, fingerprint, text_pieces

TEXT = "é\ud800\U0001f600" * 400_000
TEXT_SHA256 = "eb2e1137f753aabaf35981e38df4a34065be498e3789fe9e33e49a2fd88d78b3"
VALUE = {"a": [1, 2.5, None, True, ("x",)], 3: {"$tuple": [1]}, "n": [math.inf, {"\0set": 1}]}


@pytest.mark.parametrize(
    ("context", "sha256", "short"),
    [
        ("", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855", "267e062c984cf21c3a78406989609ceb"),
        (TEXT, TEXT_SHA256, "cf00cfedd69cb3a7cd7c3528ea703640"),
        (VALUE, "8ecc31c753c0065be42564ddf45cfc832f06a1d5246a4dc464e2e201094f38c9", "3f9723e65db69d5e8a1939a5514c1a14"),
        (None, "47ae1fc702976ed32c35f337b5efb6849efbdb8a9d5371619636a1f352fe985d", "72dcd8672407e942b72857785ffefa1d"),
    ],
    ids=["empty", "text", "value", "none"],
)
def test_a_context_hashes_as_released(context, sha256, short):
    assert (context_sha256(context), digest(context)) == (sha256, short)


def test_a_sequence_hashes_as_released():
    assert digest_all(iter(["a", 1, VALUE])) == "dca22708dc970b001e5a010c246a26df"


def test_an_upload_hashes_as_released():
    assert fingerprint(text_pieces(TEXT)) == (TEXT_SHA256, 3_600_000)
