"""This module finds the files in a folder or glob, and leaves out secrets, links and what is ignored."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlmenv.errors import ConfigError
from rlmenv.inputs.decoding import decode
from rlmenv.inputs.notices import Notices, UnusableInput, unreadable
from rlmenv.inputs.secret_files import SECRET, has_secret_name

_VERSION_CONTROL = frozenset({".git", ".hg", ".svn", ".jj"})
_PROJECT_FILES = frozenset({".gitignore", "pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod"})
_LARGEST_IGNORE_FILE = 1 << 22
# git knows these classes, as in `[[:digit:]]`, and pathspec does not.
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": " \t"}


@dataclass(frozen=True)
class _IgnoreRule:
    """One line of a `.gitignore` in `folder`, which pathspec has translated.

    git asks about each entry alone, while pathspec's `GitIgnoreSpec` matches a file and all the folders above it at
    once. That loses tracked files under everyday rules, such as `/*` followed by `!/src/`, so it is not used.
    """

    folder: str
    matches: Callable[[str], object]
    ignores: bool
    folders_only: bool
    name_only: bool

    def applies_to(self, path: str, *, is_folder: bool) -> bool:
        """Return whether the line matches this entry itself."""
        name = os.path.basename(path) if self.name_only else path[len(self.folder) :].lstrip(os.sep)
        return (is_folder or not self.folders_only) and bool(self.matches(name))


def _read_ignore_file(folder: str, name: str) -> tuple[_IgnoreRule, ...]:
    """Return a file's rules, with its last line first."""
    path = os.path.join(folder, name)
    if os.path.isfile(path):  # Not a FIFO, which would block.
        with suppress(OSError, UnusableInput), open(path, "rb") as file:  # Loading the file itself reports these.
            lines = decode(file.read(_LARGEST_IGNORE_FILE)).split("\n")
            return tuple(rule for line in reversed(lines) if (rule := _parse_rule(line, folder)))
    return ()


def _parse_rule(line: str, folder: str) -> _IgnoreRule | None:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # Most loads are of single files.

    line = re.sub(r"(?<!\\) +$", "", line)
    pattern = line.removeprefix("!").removesuffix("/")
    pattern = re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)
    pattern = re.sub(r"^/?(?:\*\*/)+(?=[^/]+$)", "", pattern)  # `**/name` means the same as `name`.
    if line.startswith("#") or not pattern.strip("/"):
        return None
    with suppress(ValueError, re.error):  # git passes over a malformed pattern too.
        if regex := GitIgnoreSpecPattern("/" + pattern.removeprefix("/")).regex:
            # A search also finds all that is under a match, which is right only for `**`.
            matches = regex.search if pattern.rpartition("/")[2] == "**" else regex.fullmatch
            return _IgnoreRule(folder, matches, not line.startswith("!"), line.endswith("/"), "/" not in pattern)
    return None


@dataclass(frozen=True)
class _IgnoreRules:
    """The ignore rules that are in force in one folder."""

    rules: tuple[_IgnoreRule, ...] = ()  # Deeper files and later lines come first, and the first match decides.
    in_repository: bool = False

    @classmethod
    def above(cls, folder: str) -> "_IgnoreRules":
        """Return the rules that a repository around `folder` hands down to it.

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

    def entering(self, folder: str) -> "_IgnoreRules":
        """Return these rules with those of `folder` on top. A repository of its own starts afresh."""
        own = _read_ignore_file(folder, ".gitignore")
        if os.path.lexists(os.path.join(folder, ".git")):
            return _IgnoreRules(own + _read_ignore_file(folder, ".git/info/exclude"), in_repository=True)
        return _IgnoreRules(own + self.rules, self.in_repository)

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """Return whether git ignores this entry of the folder."""
        return next((rule.ignores for rule in self.rules if rule.applies_to(path, is_folder=is_folder)), False)


class Exclusions:
    """The caller's own rules: patterns in the form of `.gitignore` for keys, and folders that no walk enters."""

    REASON = "excluded"

    def __init__(self, patterns: Iterable[str] = (), folders: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._skipped = {os.path.realpath(os.path.expanduser(folder)) for folder in folders}
        self._rules: list[tuple[str, _IgnoreRule]] = []
        for pattern in patterns:
            # Unlike a line of a file, a pattern is never a comment, and a shell's completion may start it with `./`.
            rule = _parse_rule(re.sub(r"^(!?)\./", r"\1/", re.sub("^#", r"\\#", pattern)), "")
            if rule is None:
                raise ConfigError(f"exclude must be a pattern as in .gitignore, such as *.log, not {pattern!r}.")
            self._rules.append((pattern, rule))
        self.unmatched = dict.fromkeys(pattern for pattern, rule in self._rules if rule.ignores)

    def match(self, key: str) -> str | None:
        """Return `key` if it is excluded, or the key of the excluded folder above it. A folder's key ends in "/"."""
        for part in re.finditer("[^/]+/?", key) if self._rules else ():
            path = key[: part.end()]
            is_excluded = False
            for pattern, rule in self._rules:
                if rule.applies_to(path.removesuffix("/"), is_folder=path.endswith("/")):
                    is_excluded = rule.ignores
                    self.unmatched.pop(pattern, None)
            if is_excluded:
                return path
        return None

    def skips(self, entry: os.DirEntry[str]) -> bool:
        """Return whether a walk must pass over this file or folder."""
        names = map(os.path.basename, self._skipped)  # Most entries are spared the look-up of their real path.
        return (entry.name in names or entry.is_symlink()) and os.path.realpath(entry.path) in self._skipped


@dataclass(frozen=True)
class FoundFile:
    """A file that a walk found and did not leave out."""

    key: str
    path: str
    size: int
    in_project: bool  # It is part of a code project, where HTML is source code.


@dataclass(frozen=True)
class _Visit:
    folder: str
    pattern: tuple[str, ...]  # The glob's remaining parts. Without any, the whole folder is wanted.
    rules: _IgnoreRules
    in_project: bool = False


class FolderWalk:
    """A walk through one folder. Each key is `prefix`, and then a path from `base`."""

    def __init__(self, root: str, base: str, notices: Notices, exclusions: Exclusions, prefix: str = "") -> None:
        self._root = root
        self._real_root = Path(os.path.realpath(root))
        self._base = base
        self._notices = notices
        self._exclusions = exclusions
        self._prefix = prefix

    def files(self, pattern: Sequence[str] = (), *, inherits_rules: bool = True) -> Iterator[FoundFile]:
        """Yield the files that match the parts of a glob, or all of them if there are no parts."""
        rules = _IgnoreRules.above(self._root) if inherits_rules else _IgnoreRules()
        pending = [_Visit(self._root, tuple(pattern), rules)]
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
            for rest, matched_by_name in _glob_matches(visit.pattern, entry.name):
                if rest and not is_folder and not os.path.isdir(entry.path):
                    continue
                is_ignored = rules.ignores(entry.path, is_folder=is_folder)
                if excluded := self._exclusions.match(self._key(entry.path) + "/" * is_folder):
                    self._notices.left_out[excluded] = Exclusions.REASON
                elif self._exclusions.skips(entry):
                    self._leave_out(entry.path, "the run's own output, cache or trace", is_folder=is_folder)
                elif entry.name in _VERSION_CONTROL:
                    self._leave_out(entry.path, "version control", is_folder=is_folder)
                elif has_secret_name(entry.name):
                    self._leave_out(entry.path, SECRET, is_folder=is_folder)
                elif is_ignored and not matched_by_name:
                    self._leave_out(entry.path, "ignored by .gitignore", is_folder=is_folder)
                elif is_folder:
                    yield _Visit(entry.path, rest, *((_IgnoreRules(), False) if is_ignored else (rules, in_project)))
                else:
                    yield from self._take(entry, in_project and not is_ignored)

    def _take(self, entry: os.DirEntry[str], in_project: bool) -> Iterator[FoundFile]:
        try:
            problem = self._link_problem(entry.path) if entry.is_symlink() else None
            if problem is None and entry.is_file():
                yield FoundFile(self._key(entry.path), entry.path, entry.stat().st_size, in_project)
                return
        except OSError as error:
            problem = unreadable(error).summary
        self._leave_out(entry.path, problem or "pipe, socket or device")

    def _leave_out(self, path: str, reason: str, *, is_folder: bool = False) -> None:
        self._notices.left_out[self._key(path) + "/" * is_folder] = reason

    def _key(self, path: str) -> str:
        return self._prefix + relative_name(path, self._base)

    def _link_problem(self, path: str) -> str | None:
        target = Path(os.path.realpath(path))
        if not os.path.exists(target):
            return "broken link"
        if not target.is_relative_to(self._real_root):
            return "link that leads out of the folder"
        if target.is_dir():
            return "link to a folder"
        parts = target.relative_to(self._real_root).parts
        if any(part in _VERSION_CONTROL or has_secret_name(part) for part in parts):
            return SECRET
        if self._exclusions.match(self._key(os.path.join(self._root, *parts))):
            return Exclusions.REASON
        return None


def relative_name(path: str, base: str) -> str:
    """Return the POSIX path from `base` to `path`. Bytes that are not UTF-8 are escaped, so that JSON can hold it."""
    name = path[len(base) :].lstrip(os.sep).replace(os.sep, "/") or "."
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _glob_matches(pattern: tuple[str, ...], name: str) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield each way that `name` fits the start of a glob, as the glob's rest and whether more than `**` matched."""
    if not pattern or pattern == ("**",):
        yield (), False
    elif pattern[0] == "**":
        yield from _glob_matches(pattern[1:], name)
        if not name.startswith("."):
            yield pattern, False
    elif name == pattern[0] or (fnmatch.fnmatchcase(name, pattern[0]) and (pattern[0][0] == "." or name[0] != ".")):
        yield pattern[1:], True
