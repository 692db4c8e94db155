"""Python before 3.11.5 matches a possessive group wrongly, unless its last branch fails at once."""

import re
from pathlib import Path

import rlmenv

POSSESSIVE_GROUP = re.compile(r"(\|\(\?!\))?(?<!\\)\)[*+?]\+")


def test_every_possessive_group_ends_with_a_branch_that_fails():
    sources = {path: path.read_text(encoding="utf-8") for path in Path(rlmenv.__file__).parent.rglob("*.py")}
    found = [(path.name, match[1]) for path, text in sources.items() for match in POSSESSIVE_GROUP.finditer(text)]
    assert found and [name for name, branch in found if not branch] == []
