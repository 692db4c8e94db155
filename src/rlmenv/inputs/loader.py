"""This module holds the functions that load files, folders, globs and pipes."""

import codecs
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, StrictStr

from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.archives import Allowance
from rlmenv.inputs.folders import Exclusions, relative_name
from rlmenv.inputs.load import Load, Rules
from rlmenv.inputs.loaded import Inputs
from rlmenv.inputs.secret_files import SECRET
from rlmenv.inputs.sources import Source, label_of, name_of, resolve_sources
from rlmenv.memory import largest_value
from rlmenv.options import Count, check

_HtmlMode = Annotated[Literal["auto", "text", "source"], Field(description='"auto", "text" or "source"')]
_Patterns = Annotated[list[StrictStr], Field(description="a pattern or a list of patterns")]


def load_context(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int | None = None,
    html: Literal["auto", "text", "source"] = "auto",
    exclude: str | Iterable[str] = (),
    on_notice: Callable[[str], None] | None = None,
) -> str | dict[str, str]:
    """Load files, folders, archives, globs, pipes, binary streams or "-" (standard input) as a context.

    One file or stream gives a string. An archive or anything else gives a sorted mapping from POSIX path to text.

    Args:
        *sources: Any number of them, or one list.
        encoding: For text without a byte-order mark. By default it is found from the content.
        max_bytes: The most that all inputs may hold together, after decompression and unpacking. By default it
            follows the machine's memory: a third of it for one text, and less for a document or several files.
        html: "text" keeps what a reader sees, and "source" the markup. "auto" is "source" for files that a folder
            or glob finds in a code project, and "text" for the rest.
        exclude: Patterns as in `.gitignore`. They are matched against the keys, those of named files too.
        on_notice: Gets a few lines on what was left out or guessed. By default they are logged as warnings.

    Raises:
        InputError: A source that was named is unusable, there is no text at all, or there is too much.
    """
    rules = replace(_rules(encoding, max_bytes, html, exclude), keeps_files=False)
    context: str | dict[str, str] = _load_and_tell(sources, rules, on_notice).context
    return context


def load_inputs(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int | None = None,
    html: Literal["auto", "text", "source"] = "auto",
    exclude: str | Iterable[str] = (),
    skip: Iterable[str | os.PathLike[str]] = (),
    on_notice: Callable[[str], None] | None = None,
) -> Inputs:
    """Load sources as `load_context` does, and also return the files themselves and an account of the rest.

    A sound file with no text form, such as an image or a database, is no error here. It is only a file.

    Args:
        *sources: Any number of them, or one list.
        encoding: As for `load_context`, as are `max_bytes`, `html`, `exclude` and `on_notice`.
        skip: Folders and files to leave out where a walk meets them, such as the one that a run writes to.

    Raises:
        InputError: A source that was named is unusable, there is nothing at all, or there is too much.
    """
    return _load_and_tell(sources, _rules(encoding, max_bytes, html, exclude, skip), on_notice)


def list_files(path: str | os.PathLike[str]) -> Inputs:
    """List a file as it is, or a folder's files under the rules for what is left out. Nothing is converted."""
    path = os.path.join(os.curdir, path) if os.fspath(path) == "-" else os.path.expanduser(path)
    if os.path.isfile(path):
        key = relative_name(os.path.basename(path), "")
        listed = Inputs("", key, {key: os.path.realpath(path)}, key=key)
    elif os.path.exists(path) and not os.path.isdir(path):
        raise InputError(f"{label_of(path)} is a pipe or a device. Save it to a file, or pass its bytes.")
    else:
        listed = _load([path], Rules(wants_text=False))
        withheld = dict.fromkeys(sorted(listed.context.keys() - listed.files.keys()), SECRET)
        listed = replace(listed, context={}, left_out={**listed.left_out, **withheld}, notes={})
    return replace(listed, only_files=dict.fromkeys(listed.files, "given as a path"))


def load_as_release_1(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int | None = None,
    html: Literal["auto", "text", "source"] = "auto",
) -> str | dict[str, str]:
    """Return the context that the first release gave, for traces that hold only its hash."""
    rules = replace(_rules(encoding, max_bytes, html), keeps_files=False, as_release_1=True)
    context: str | dict[str, str] = _load_and_tell(sources, rules, lambda notice: None).context
    return context


def _rules(
    encoding: str | None,
    max_bytes: int | None,
    html: str,
    exclude: str | Iterable[str] = (),
    skip: Iterable[str | os.PathLike[str]] = (),
) -> Rules:
    if max_bytes is not None:
        check("max_bytes", max_bytes, Count)
    check("html", html, _HtmlMode)
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if patterns:
        check("exclude", patterns, _Patterns)
    folders = [skip] if isinstance(skip, str | os.PathLike) else skip
    return Rules(max_bytes, _codec_name(encoding), html, Exclusions(patterns, folders))


def _load_and_tell(
    sources: Sequence[Source | Sequence[Source]], rules: Rules, on_notice: Callable[[str], None] | None
) -> Inputs:
    flat = _flatten(sources)
    loaded = _load(flat, rules)
    texts = [loaded.context] if loaded.key else loaded.context.values()
    if not loaded.only_files and all(not text or text.isspace() for text in texts):
        subject = label_of(flat[0]) if len(flat) == 1 else "The input"
        if not loaded.key and loaded.lines():
            fix = "Exclude less" if Exclusions.REASON in loaded.left_out.values() else "Name a file to load it"
            raise InputError(f"{subject} holds no text to load. {'; '.join(loaded.lines())}. {fix}.")
        raise InputError(f"{subject} is empty. Check the path, or the command that wrote it.")
    for line in loaded.lines():
        (on_notice or logging.getLogger("rlmenv").warning)(line)
    return loaded


def _load(sources: list[Source], rules: Rules) -> Inputs:
    load = Load(rules, Allowance(rules.max_bytes or largest_value()))
    inputs, load.is_single = resolve_sources(sources, load.notices, rules.exclusions)
    try:
        load.read(inputs)
    finally:
        load.scratch.keep_only(load.files.values())
    for key in sorted(load.withheld & load.texts.keys()) if rules.keeps_files else ():
        load.notices.add(key, "Its text is loaded but the file is withheld, since a part of it was left out")
    for pattern in rules.exclusions.unmatched:
        load.notices.add(pattern, "Patterns that matched nothing (they start inside the folder that is loaded)")

    single = inputs[0].key if load.is_single else None
    paths = [os.fspath(each) if isinstance(each, str | os.PathLike) else "-" for each in sources]
    return Inputs(
        context=load.texts.get(single, "") if single else dict(sorted(load.texts.items())),
        name=single if single in load.files else name_of(paths),
        files=dict(sorted(load.files.items())),
        only_files=load.only_files,
        left_out=load.notices.left_out,
        notes=load.notices.notes,
        key=single,
        scratch=load.scratch,
    )


def _flatten(sources: Sequence[Source | Sequence[Source]]) -> list[Source]:
    flat: list[Source] = []
    for source in sources:
        flat.extend(source if isinstance(source, list | tuple) else [source])  # type: ignore[list-item]
    if not flat:
        raise InputError('There is nothing to load. Pass a file, a folder, a glob, or "-" for standard input.')
    return flat


def _codec_name(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        b"text".decode(encoding, "replace")  # Unlike a look-up, this also refuses codecs such as base64.
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding must name a text encoding, such as utf-8 or cp1252, not {encoding!r}.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
