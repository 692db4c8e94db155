"""Texts that are built to break a parser."""

import pytest
from hypothesis import strategies as st

PARTS = [
    *"[](){}'\",:;.-+*/\\#$%!^_=<>|`~ \n\t\r\0\x1c019axeEjf",
    *[
        "\ud800",
        "\udfff",
        "\u0301",
        "\u0316",
        "\u0f73",
        "\uff9e",
        "\u1100",
        "\u1161",
        "İ",
        "ß",
        "٣",
        "²",
        "５",
        "東",
        "−",
    ],
    *["9" * 400, "9" * 5000, "0x" + "f" * 5000, "1e999999999", "1e-999", "+1j", "NaN", "Infinity", "1if ", "1,000"],
    *["[" * 90, "]" * 90, "[" * 2000, "]" * 2000, '{"a":', '"""', "'''", "'\\d'", "\\ud800", "set()", "None", "..."],
    *["Answer: ", "Label:", "Date: ", "\\boxed{", "\\frac{", "\\text{", " and ", " million", "np.int64(", "January"],
    *["FINAL(", "FINAL_VAR(", "```", "```repl\n", "~~~py ", "<think>", "</think>", "lambda:", "for x in x", "#### "],
]

hostile_text = st.builds(
    lambda brackets, parts: brackets[:1] + "".join(parts) + brackets[1:],
    st.sampled_from(["", "[]", "()", "{}", '""']),
    st.lists(st.sampled_from(PARTS), max_size=12),
)

# A socket that an earlier test left behind may be collected at any moment, and is no fault of the text under test.
fails_on_warning = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

NAMED_CASES = [
    "",
    "[" + "9" * 400 + "+1j]",
    "[0x" + "f" * 5000 + "]",
    "[" * 900 + "]" * 900,
    "[" * 5000 + "]" * 5000,
    '{"a":' * 900 + "1" + "}" * 900,
    "[" + "-" * 5000 + "1]",
    "['\\d', '\\777', 1if 1else 1]",
    "{[1]: 2}",
    '["\\ud800"]',
    "1e999",
    "9" * 400,
    "9" * 5000,
    "a" + "\u0301\u0316" * 2000,
    "\ud800\0",
]
