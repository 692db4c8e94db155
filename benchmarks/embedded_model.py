"""Count the questions about Moby-Dick that a model answers: `python benchmarks/embedded_model.py MOBY_DICK.TXT`.

Counts are computed here and must match exactly. A look-up is right if the answer, of at most 12 words, holds the fact.
The prompt was tuned on the `tuning` questions only. The look-ups and their answers are model-written.
The exit status is 1 if the share of right answers is below `--target`.
"""

import argparse
import re
import sys
import time

from rlmenv import LocalRLMRunner, load_context, load_model
from rlmenv.llm.embedded import embedded_model

TARGET = 0.7  # The 1.7B model gets 8 of 10. Another CPU's rounding may tip one close answer.


def questions(text: str) -> dict[str, list[tuple[str, str, object]]]:
    lines = text.splitlines()
    return {
        "tuning": [
            ("count", 'How many times does the word "Ahab" appear?', text.count("Ahab")),
            ("count", "How many lines does the text have?", len(lines)),
            ("count", 'How many lines contain "harpoon"?', sum("harpoon" in line for line in lines)),
            ("look-up", "Who is the chief mate of the Pequod?", "Starbuck"),
            ("look-up", "What island is Queequeg a native of?", "Rokovoko|Kokovoko"),
            ("look-up", "Who is the landlord of the Spouter Inn?", "Coffin"),
            ("look-up", "What is the name of Queequeg's little god?", "Yojo"),
        ],
        "held-out": [
            ("count", 'How often does "Nantucket" occur in the text?', text.count("Nantucket")),
            ("count", "How many characters long is the text?", len(text)),
            ("count", "How many words are there, splitting on whitespace?", len(text.split())),
            ("count", 'How many lines start with "CHAPTER"?', sum(line.startswith("CHAPTER") for line in lines)),
            ("count", "How long is the longest line?", max(map(len, lines))),
            ("look-up", "Who was the second mate?", "Stubb"),
            ("look-up", "Where is Tashtego from?", "Gay Head|Martha"),
            ("look-up", "What is the name of the old black cook?", "Fleece"),
            ("look-up", "Which ship picked up the narrator while searching for her missing children?", "Rachel"),
            ("look-up", "Who was the captain of the Essex?", "Pollard"),
        ],
    }


def is_right(kind: str, answer: str | None, expected: object) -> bool:
    if answer is None or kind == "count":
        return answer == str(expected)
    return len(answer.split()) <= 12 and re.search(str(expected), answer, re.IGNORECASE) is not None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book")
    parser.add_argument("--model", default=embedded_model().spec)
    parser.add_argument("--questions", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--count", type=int, help="Ask only this many of them.")
    parser.add_argument("--target", type=float, default=TARGET, help="The least share of right answers that passes.")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    text = str(load_context(arguments.book))
    model = load_model(arguments.model)
    runner = LocalRLMRunner(model, max_iterations=6, verbose=arguments.verbose)
    runner.run("warm up", "How many characters are there?", timeout_s=300)

    marks = []
    for kind, question, expected in questions(text)[arguments.questions][: arguments.count]:
        started = time.perf_counter()
        result = runner.run(text, question)
        marks.append(is_right(kind, result.final_answer, expected))
        seconds = time.perf_counter() - started
        verdict = "right" if marks[-1] else "wrong"
        print(
            f"{verdict}  {seconds:5.1f} s  {result.iterations} turns  {question}  {result.final_answer!r:.80}",
            flush=True,
        )
    share = sum(marks) / max(1, len(marks))
    is_met = share >= arguments.target
    print(f"{sum(marks)} of {len(marks)} right")
    print(f"Share {share:.2f}, target {arguments.target:.2f}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
