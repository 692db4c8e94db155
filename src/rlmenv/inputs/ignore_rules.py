"""The `.gitignore` rules in force in one folder. pathspec translates the patterns; git's precedence is here."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlmenv.inputs.decoding import decode
from rlmenv.inputs.report import Unusable

_LARGEST_FILE = 1 << 22
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": " \t"}


@dataclass(frozen=True)
class _Rule:
    folder: str  # Where its file is, with a trailing separator.
    matches: Callable[[str], object]
    ignores: bool
    folders_only: bool
    name_only: bool


@dataclass(frozen=True)
class IgnoreRules:
    _rules: tuple[_Rule, ...] = ()  # The first match decides: deeper files and later lines come first.
    in_repository: bool = False

    @classmethod
    def above(cls, folder: str) -> "IgnoreRules":
        """The rules that a repository around `folder` hands down to it.

        A folder that the repository ignores is no part of it, so whoever asks for that folder gets it whole.
        """
        rules = cls()
        path = Path(folder)
        for parent, child in zip(reversed(path.parents), reversed([path, *path.parents][:-1]), strict=True):
            if rules.in_repository or os.path.lexists(parent / ".git"):
                rules = rules.entering(str(parent))
            if rules.ignores(str(child), is_folder=True):
                rules = cls()
        return rules

    def entering(self, folder: str) -> "IgnoreRules":
        """These rules with those of `folder` on top. A repository of its own starts afresh."""
        own = _read_rules(folder, ".gitignore")
        if os.path.lexists(os.path.join(folder, ".git")):
            return IgnoreRules(own + _read_rules(folder, ".git/info/exclude"), in_repository=True)
        return IgnoreRules(own + self._rules, self.in_repository)

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """Whether the rules match this entry itself. Callers do not enter an ignored folder."""
        name = os.path.basename(path)
        for rule in self._rules:
            if rule.folders_only and not is_folder:
                continue
            if rule.matches(name if rule.name_only else path[len(rule.folder) :].replace(os.sep, "/")):
                return rule.ignores
        return False


def _read_rules(folder: str, name: str) -> tuple[_Rule, ...]:
    path = os.path.join(folder, name)
    text = ""
    if os.path.isfile(path):  # Not a FIFO, which would block.
        with suppress(OSError, Unusable), open(path, "rb") as file:  # The walk reports it when it loads the file.
            text = decode(file.read(_LARGEST_FILE), None, note=lambda _: None)
    rules = (_parse(line, os.path.join(folder, "")) for line in reversed(text.split("\n")) if line)
    return tuple(rule for rule in rules if rule)


def _parse(line: str, folder: str) -> _Rule | None:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    if line.startswith("#"):
        return None
    line = re.sub(r"(?<!\\) +$", "", line)
    pattern = line.removeprefix("!").removesuffix("/")
    pattern = re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)
    pattern = re.sub(r"^/?(?:\*\*/)+(?=[^/]+$)", "", pattern)  # `**/name` means the same as `name`.
    if not pattern.strip("/"):
        return None
    try:
        regex = GitIgnoreSpecPattern("/" + pattern.removeprefix("/")).regex
    except (ValueError, re.error):  # git passes over a malformed pattern too.
        return None
    if regex is None:
        return None
    # The regex also matches all that is under a match. That is only right for `**`: `!logs` does not free `logs/a.tmp`.
    matches = regex.search if pattern.rpartition("/")[2] == "**" else regex.fullmatch
    return _Rule(folder, matches, not line.startswith("!"), line.endswith("/"), name_only="/" not in pattern)
