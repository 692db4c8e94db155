"""Fill in a judge's prompt template. Only known placeholders are filled, and once, so other braces are harmless."""

import functools
import re
import warnings
from collections.abc import Mapping
from string import Formatter
from typing import Any

from rlmenv.errors import ConfigError

_PATH = r"(?:\.\w+|\[[^\]{}]+\])*"
_ANY_NAME = re.compile(r"(?<![\w{}])\{([A-Za-z_][\w.]*)\}")
_FROM_POLICY = ("action", "observation", "answer", "evidence")


class Template:
    """A prompt template, read against the placeholders that a judge knows.

    Attributes:
        names: The placeholders that it uses, without their parts: `action` for `{action.code}`.
    """

    def __init__(self, text: str, known: tuple[str, ...]) -> None:
        self._text, self._known = text, known
        field = re.compile(rf"({'|'.join(known)}){_PATH}")
        self._placeholder = re.compile(rf"\{{({field.pattern})(?:![rsa])?(?::[^\s{{}}]*)?\}}")
        try:
            fields = [name for _, name, _, _ in Formatter().parse(text) if name is not None]
            self._is_format_string = all(map(field.fullmatch, fields))  # As in OpenEnv, where `{{` is one brace.
        except ValueError:
            self._is_format_string = False
        if not self._is_format_string:
            fields = [placeholder[1] for placeholder in self._placeholder.finditer(text)]
        self._fields = {name: re.split(r"[.\[]", name)[0] for name in fields}
        self._unknown = [name for name in _ANY_NAME.findall(text) if not field.fullmatch(name)]
        self.names = frozenset(self._fields.values())

    def render(self, judge: str, values: Mapping[str, Any]) -> str:
        """Fill in `values`. `judge` names the rubric in a message."""
        if self._unknown:
            problem = f"{judge} cannot fill in {{{self._unknown[0]}}}. It knows: {', '.join(self._known)}."
            if not self.names:
                raise ConfigError(f"{problem} The judge would see nothing of the step.")
            warnings.warn(f"{problem} It is sent as it stands.", stacklevel=1)
        for field in (field for field, name in self._fields.items() if name == "task_metadata"):
            try:
                Formatter().get_field(field, (), values)
            except (LookupError, AttributeError, TypeError):
                keys = ", ".join(map(str, values["task_metadata"])) or "nothing"
                raise ConfigError(f"{judge} cannot fill in {{{field}}}. This task's metadata has: {keys}.") from None
        if self._is_format_string:
            return self._text.format(**values)
        return self._placeholder.sub(lambda placeholder: placeholder[0].format(**values), self._text)

    def policy_texts(self, values: Mapping[str, Any]) -> list[str]:
        """Give what the prompt shows of the policy's own writing."""
        fields = (field for field, name in self._fields.items() if name in _FROM_POLICY)
        return [str(Formatter().get_field(field, (), values)[0]) for field in fields]


read_template = functools.lru_cache(maxsize=256)(Template)
