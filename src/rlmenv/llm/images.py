"""This module defines an image in a request, and estimates the tokens that a model will count for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rlmenv.errors import ModelError
from rlmenv.trace.events import ImageInfo

_PATCH_PIXELS = 28  # The side of the square for which Claude and Qwen-VL count one token.
_USUAL_TOKENS = 1600  # Many providers scale a larger image down to about this.
_MOST_FOR_TILES = 6500  # Others count whole tiles, however small the image: up to 6,404 tokens at Together.
_MOST_PATCHES = 16_384
_MOST_FOR_4O_MINI = 2833 + 8 * 5667  # OpenAI bills its images as the larger model's, in far cheaper tokens.


@dataclass(frozen=True, slots=True)
class Image:
    """An image is a file's bytes in base64, as every API takes them, with what events say of it."""

    info: ImageInfo
    base64: str = field(repr=False)

    @property
    def data_url(self) -> str:
        return f"data:{self.info.media_type};base64,{self.base64}"


def count_image_tokens(images: Iterable[Image]) -> int:
    """Return the likely tokens of `images`, for checking a prompt against the window."""
    return sum(min(_patches(image), _USUAL_TOKENS) for image in images)


def image_token_ceiling(images: Iterable[Image], model: str) -> int:
    """Return the most tokens that a provider is known to count for `images`, for reserving budget."""
    least = _MOST_FOR_4O_MINI if "4o-mini" in model else _MOST_FOR_TILES
    return sum(max(least, min(_patches(image), _MOST_PATCHES)) for image in images)


def cannot_see(model: str) -> ModelError:
    """Make the error for images that are meant for a model which is given only text. It is no outage."""
    return ModelError(
        f"{model} takes only text, so nothing was sent. Images need a vision model behind an OpenAI-compatible, "
        "Anthropic or Ollama API. Go on without them."
    )


def _patches(image: Image) -> int:
    return -(-image.info.width // _PATCH_PIXELS) * -(-image.info.height // _PATCH_PIXELS)
