"""A rubric's state from the first release loads whole, and scores as it did."""

import json
from pathlib import Path

from tests.release_1.rubric_state import describe, tree

STORED = json.loads(Path(__file__).with_name("rubric_state.json").read_text(encoding="utf-8"))


def test_a_stored_state_loads_whole_and_scores_the_same():
    rubric = tree(tuned=False)
    assert [key for key, value in rubric.state_dict().items() if value == STORED["state"][key]] == []
    rubric.load_state_dict(STORED["state"])
    assert describe(rubric) == STORED


def test_what_identifies_a_rubric_is_spelled_the_same():
    """An evaluation folder stores a hash of this text, so order and `1` against `1.0` count too."""
    for rubric in (tree(tuned=True), tree(tuned=True).clone()):
        assert json.dumps(describe(rubric)) == json.dumps(STORED)
