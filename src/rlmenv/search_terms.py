"""This module picks the words of a question that are worth looking for. Code in the sandbox imports it too."""

import re

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, kana and Han, which are written without spaces, as ranges for a regular expression."""

_WORD = rf"[{UNSPACED}]+|[^\W_{UNSPACED}]+"
_COMMON_WORDS = (
    "a an and are as at be been by can did do does for from had has have he her him his how i if in is it its me my "
    "of on or s she so that the their them there these they this to was we were what when where which who whom "
    "whose why will with would you your"
)


def keywords(query: str) -> list[str]:
    """Return the words of a query that matter, in its order and in lower case."""
    words, common = list(dict.fromkeys(re.findall(_WORD, lower(query)))), _COMMON_WORDS.split()
    return [word for word in words if word not in common] or words


def search_terms(query: str) -> list[str]:
    """Return a regular expression for each keyword."""
    terms = []
    for word in keywords(query):
        if re.match(f"[{UNSPACED}]", word):
            terms += [word[index : index + 2] for index in range(max(1, len(word) - 1))]
            continue
        stem = re.sub(r"(?<=[a-z]{3})(?:ing|ed|ies|es|s|e|y)$", "", word) if word.isalpha() else word
        ending = "(?:ing|ed|ied|ies|es|s|e|y|d)?" if word.isalpha() and len(stem) > 2 else ""
        # The literal comes first because the regex engine scans for a literal prefix far faster.
        terms.append(rf"{stem}(?<![^\W_{UNSPACED}]{stem}){ending}(?![^\W_{UNSPACED}])")
    return list(dict.fromkeys(terms))


def lower(text: str) -> str:
    """Put text in lower case, as the terms expect it."""
    return text.replace("\u0130", "I").lower()  # Dotted I alone grows when lowered, which would shift positions.
