"""Find the files under a folder, or those that match a glob, and report what is passed over."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rlmenv.inputs.ignore_rules import IgnoreRules
from rlmenv.inputs.report import Report, unreadable
from rlmenv.inputs.secret_files import SECRET, has_secret_name

_VERSION_CONTROL = frozenset({".git", ".hg", ".svn", ".jj"})
_PROJECT_FILES = frozenset({".gitignore", "pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod"})


@dataclass(frozen=True)
class FoundFile:
    path: str
    size: int
    in_project: bool  # It is part of a code project, where HTML is source code.


@dataclass(frozen=True)
class _Visit:
    folder: str
    pattern: tuple[str, ...]  # The glob's remaining parts. Without any, the whole folder is wanted.
    rules: IgnoreRules
    in_project: bool = False


class Walker:
    """Walks one folder. `base` is the folder that names in the report are relative to."""

    def __init__(self, root: str, base: str, report: Report) -> None:
        self._root = root
        self._real_root = Path(os.path.realpath(root))
        self._base = base
        self._report = report

    def files(self, pattern: Sequence[str] = ()) -> Iterator[FoundFile]:
        pending = [_Visit(self._root, tuple(pattern), IgnoreRules.above(self._root))]
        while pending:
            for result in self._visit(pending.pop()):
                if isinstance(result, FoundFile):
                    yield result
                else:
                    pending.append(result)

    def _visit(self, visit: _Visit) -> Iterator[FoundFile | _Visit]:
        try:
            with os.scandir(visit.folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            self._leave_out(visit.folder, unreadable(error).summary, is_folder=True)
            return
        rules = visit.rules.entering(visit.folder)
        in_project = visit.in_project or rules.in_repository or any(entry.name in _PROJECT_FILES for entry in entries)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            for rest, matched_by_name in _steps(visit.pattern, entry.name):
                if rest and not is_folder and not os.path.isdir(entry.path):
                    continue
                is_ignored = rules.ignores(entry.path, is_folder=is_folder)
                if entry.name in _VERSION_CONTROL:
                    self._leave_out(entry.path, "version control", is_folder=is_folder)
                elif has_secret_name(entry.name):
                    self._leave_out(entry.path, SECRET, is_folder=is_folder)
                elif is_ignored and not matched_by_name:
                    self._leave_out(entry.path, "ignored by .gitignore", is_folder=is_folder)
                elif is_folder:
                    yield _Visit(entry.path, rest, *((IgnoreRules(), False) if is_ignored else (rules, in_project)))
                else:
                    yield from self._take(entry, in_project and not is_ignored)

    def _take(self, entry: os.DirEntry[str], in_project: bool) -> Iterator[FoundFile]:
        try:
            problem = self._link_problem(entry.path) if entry.is_symlink() else None
            if problem is None and entry.is_file():
                yield FoundFile(entry.path, entry.stat().st_size, in_project)
                return
        except OSError as error:
            problem = unreadable(error).summary
        self._leave_out(entry.path, problem or "pipe, socket or device")

    def _leave_out(self, path: str, reason: str, *, is_folder: bool = False) -> None:
        self._report.leave_out(relative_name(path, self._base) + "/" * is_folder, reason)

    def _link_problem(self, path: str) -> str | None:
        target = Path(os.path.realpath(path))
        if not os.path.exists(target):
            return "broken link"
        if not target.is_relative_to(self._real_root):
            return "link that leads out of the folder"
        if target.is_dir():
            return "link to a folder"
        if any(part in _VERSION_CONTROL or has_secret_name(part) for part in target.relative_to(self._real_root).parts):
            return SECRET
        return None


def relative_name(path: str, base: str) -> str:
    """The POSIX path from `base` down to `path`. Bytes that are not UTF-8 are escaped, so that JSON can hold it."""
    name = path[len(base) :].lstrip(os.sep).replace(os.sep, "/") or "."
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _steps(pattern: tuple[str, ...], name: str) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Each way that `name` fits the start of a glob: the glob's rest, and whether more than `**` matched the name."""
    if not pattern or pattern == ("**",):
        yield (), False
    elif pattern[0] == "**":
        yield from _steps(pattern[1:], name)
        if not name.startswith("."):
            yield pattern, False
    elif name == pattern[0] or (fnmatchcase(name, pattern[0]) and (pattern[0][0] == "." or name[0] != ".")):
        yield pattern[1:], True
