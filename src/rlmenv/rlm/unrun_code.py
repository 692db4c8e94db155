"""Find code that a model wrote in a form which we do not run. What it says after such code may be invented."""

import re

from rlmenv.llm.markup import TOOL_CALL

_TAGS = "code|repl|python|execute"
_LANGUAGES = "bash|sh|shell|zsh|console|pycon|tool_code|tool_call|code"
# A section that is never closed reaches the end of the text, so no part is read twice.
_SECTION = re.compile(
    rf"(?P<call>(?<![`'\"])(?:{TOOL_CALL.pattern}))"
    rf"|(?<![`'\"])<(?P<tag>{_TAGS})(?: [^<>\n]{{0,80}})?>(?P<tagged>.*?)(?:</(?P=tag)>|\Z)"
    r"|^[ \t]*+(?P<fence>`{3,16}+|~{3,16}+)[ \t]*+(?P<language>[^`\n]*+)\n(?P<fenced>.*?)(?:(?P=fence)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_CODE_LANGUAGE = re.compile(rf"(?:{_LANGUAGES})\b", re.IGNORECASE)
# Models also put data, output and their answer in a bare fence. Code calls something, imports, or reads the context.
_CODE_LINE = re.compile(
    r"^[ \t]*+(?:>>> |import \w|from [\w.]++ import |(?:\w++ *+= *+)?(?:(?!FINAL)[\w.]++\(|context *+$))"
    r"|\bcontext(?:\[|\.\w)|\bin context *+[:\])]",
    re.MULTILINE,
)


def first_unrun_code(prose: str) -> int | None:
    """Give the place of the first tool call, or of code in a bare fence or a tag, in text with no block that runs."""
    for section in _SECTION.finditer(prose):
        if section["call"] or _CODE_LANGUAGE.match(section["language"] or ""):
            return section.start()
        if not section["language"]:
            body = section["tagged"] or section["fenced"] or ""
            if _CODE_LINE.search(body.partition("FINAL(")[0]):  # A lone marker is the answer, and we work it out.
                return section.start()
    return None
