"""The library's messages name Python keywords. This module spells those as the running command's flags.

A message may also hold a file's name or a server's words, so a word is taken for a keyword only where our own
sentences put one: `max_bytes must be`, `raise max_bytes`, `html="text"` or `max_tokens (--max-tokens)`.
"""

import os
import re
from typing import Any

_WORD = re.compile(
    r"""
    (?<!\w)(?:'[^']*'|"[^"]*") | \(HTTP\ .*?\)\.  # Quoted text and a server's own words are passed over.
    | (?<![\w./\\-]) (?P<name>[a-z][a-z_]*) (?![\w/\\-]|\.\w)  # A word that is no part of a path.
      (?:=(?P<value>True|False|'\w+'|"\w+"))?
      (?:\ \((?P<flag>--[a-z-]+)\))?
    """,
    re.VERBOSE,
)
_ADVICE = re.compile(r"\b(?:raise|lower|low|set|pass|give|in) $", re.IGNORECASE)
_VERDICT = re.compile(r" (?:must|needs|names|exceeded|reached|was|cannot set)\b")

_options: dict[str, Any] = {}  # Not a context variable, since threads report too, and `main` does after the command.


def use_flags_of(command: Any) -> None:
    """Make `command` the running one."""
    _options.clear()
    _options.update({each.name: each for each in command.params if each.param_type_name == "option"})


def with_flag_names(text: str) -> str:
    """Spell the keywords in one of the library's messages as flags. One that the command has no flag for stays."""
    return _WORD.sub(_as_flag, text)


def _as_flag(word: re.Match[str]) -> str:
    if word["flag"]:
        is_offered = any(word["flag"] in each.opts + each.secondary_opts for each in _options.values())
        return word["flag"] if is_offered else word[0]
    if word["name"] not in _options or not (word["value"] or _is_keyword(word)):
        return word[0]
    option = _options[word["name"]]
    match word["value"]:
        case None | "True":
            return str(option.opts[0])
        case "False":
            return str(next(iter(option.secondary_opts), word[0]))
        case quoted:
            return f"{option.opts[0]} {quoted[1:-1]}"


def _is_keyword(word: re.Match[str]) -> bool:
    before, after = word.string[: word.start()], word.string[word.end() :]
    if "_" not in word["name"]:  # "model" and "encoding" are English too.
        return not before and after.startswith(" must ")
    return bool(_ADVICE.search(before) or _VERDICT.match(after)) and not os.path.lexists(word["name"])
