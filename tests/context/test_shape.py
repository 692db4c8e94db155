"""A context's shape tells its size, its parts and its start."""

import json

from rlmenv.context import ContextShape, as_text


def test_text_has_a_length_and_a_preview():
    assert ContextShape.of("abcdef", 4) == ContextShape("str", 6, "abcd")


def test_a_container_lists_its_parts_and_previews_its_json():
    context = {"a": "é" * 30, "b": [12, None]}
    assert ContextShape.of(context, 12) == ContextShape("dict", 36, as_text(context)[:12], 2, (("a", 30), ("b", 6)))
    assert json.loads(ContextShape.of(context, 100).preview) == context


def test_only_the_first_parts_are_listed():
    shape = ContextShape.of(("x",) * 150, 0)
    assert (shape.type_name, shape.length, shape.part_count, len(shape.parts)) == ("list", 150, 150, 100)
