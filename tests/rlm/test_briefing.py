"""What the loop says to a model that goes astray, what a trained model is told, and a loop of one's own."""

import re

import pytest

import rlmenv
from rlmenv import LocalREPLEnv, LocalRLMRunner, Prompter, Reply, Usage, extract_code_blocks
from rlmenv.rlm.advice import useful_packages
from rlmenv.rlm.examples import worked_examples
from rlmenv.rlm.overview import Format
from tests.support.scripts import Script, is_subcall, repl

LOG = "".join(f"level={'WARN' if n % 4 else 'INFO'} ms={n}\n" for n in range(1000))
TABLE = "town,age\n" + "Cork,31\nLeeds,45\n" * 500
STORY = "The crew slept.\n\n" * 500 + "The cook was named Fleece."
FULL, COMPACT, BARE = rlmenv.RLM_SYSTEM_PROMPT, rlmenv.RLM_SYSTEM_PROMPT_COMPACT, rlmenv.RLM_SYSTEM_PROMPT_BARE


def play(*replies, context=LOG, question="How many warnings?", **options):
    script = Script(*replies)
    return script, LocalRLMRunner(script, **options).run(context, question)


def test_the_model_is_told_its_limits_and_only_packages_that_a_cell_can_import():
    imports = repl(f"import {', '.join(useful_packages())}\nFINAL(len(context))")
    script, result = play(imports, step_timeout_s=70, memory_limit_mb=3000, max_output_length=900)
    assert "70 s and 3,000 MB, and you see 900 characters" in script.heard(0) and "numpy" in script.heard(0)
    assert result.iterations == 1 and result.final_answer == str(len(LOG))


@pytest.mark.parametrize("prompt", [FULL, COMPACT], ids=["full", "compact"])
@pytest.mark.parametrize(
    ("context", "code", "advice"),
    [
        (LOG, "print(context.count('warn'))", "empty or zero"),
        (LOG, "max(x for x in context.split() if x == 'warn')", "Nothing passed your filter"),
        (LOG, "open('app.log')", "already in the variable `context`"),
        (LOG, "re.findall('W', context)", "Add `import re`"),
        (LOG, "Counter(context)", "from collections import Counter"),
        (LOG, "import no_such_package", "the standard library and numpy"),
        (LOG, "import classify", "classify is built in"),
        (LOG, "import re; re.search('warn', context).group()", "matched nothing"),
        (LOG, "int(context.split()[1])", "not only a number"),
        (LOG, "FINAL_VAR('There are 750')", 'call FINAL("the text")'),
        (TABLE, "context['town']", "csv.DictReader(io.StringIO(context))"),
        (TABLE, "context.split()[1][-2:] > 40", "Convert it with int()"),
        ({"a.txt": LOG}, "context.splitlines()", "context.items()"),
    ],
    ids=range(13),
)
def test_a_cell_that_goes_nowhere_gets_advice(prompt, context, code, advice):
    script, _ = play(repl("len(context)"), repl(code), "FINAL(1)", context=context, system_prompt=prompt)
    assert advice in script.heard(2) and advice not in script.heard(1)


def test_a_small_model_is_not_offered_a_result_that_rests_on_failed_sub_calls():
    cell = repl("len(llm_query_batched(list(context[:5])))")
    script, _ = play(cell, "FINAL(1)", system_prompt=COMPACT, max_llm_calls=4)
    assert "sub-calls failed" in script.heard(1) and "call FINAL(5)" not in script.heard(1)


def test_a_cell_is_called_repeated_only_if_its_outcome_is_too():
    cells = ["seen = []", "seen.append(1); seen", "seen.append(1); seen", "context[:5]", "context[:5]", "FINAL(1)"]
    script, _ = play(*map(repl, cells))
    assert ["same code before" in script.heard(turn) for turn in range(1, 6)] == [False] * 4 + [True]


@pytest.mark.parametrize("guess", ["FINAL(3)", repl("FINAL(3)"), repl("n = 3\nFINAL(n)")])
def test_a_guess_is_held_back_once(guess):
    script, result = play(guess, repl("FINAL(context.count('WARN'))"))
    assert result.final_answer == "750" and "no code has looked" in script.heard(1)
    _, insisted = play(guess)
    assert (insisted.final_answer, insisted.iterations, insisted.stop_reason) == ("3", 2, "final")


@pytest.mark.parametrize(
    ("replies", "options"),
    [
        ([repl("len(context)"), "FINAL(3)"], {}),
        ([repl("FINAL(ask())")], {"tools": {"ask": lambda: 3}}),
        (["FINAL(3)"], {"context": "short"}),
        (["FINAL(3)"], {"max_iterations": 1}),
        (["FINAL(3)"], {"max_llm_calls": 1}),
        (["FINAL(3)"], {"system_prompt": BARE}),
        ([repl("who = 'Fleece'\nFINAL(who)")], {"context": STORY, "question": "Who is the cook?"}),
    ],
)
def test_other_answers_are_taken_at_once(replies, options):
    _, result = play(*replies, **options)
    assert (result.iterations, result.stop_reason) == (len(replies), "final")


def test_a_follow_up_may_be_answered_from_what_was_seen():
    with LocalRLMRunner(Script(repl("FINAL(len(context))"), "FINAL(3)")).conversation(LOG) as conversation:
        conversation.ask("How long?")
        assert conversation.ask("And so?").iterations == 1


@pytest.mark.parametrize(("recorded_with", "turns"), [(BARE, 1), (None, 2)], ids=["taken", "held back"])
def test_a_resume_treats_a_guess_as_the_recorded_run_did(tmp_path, recorded_with, turns):
    LocalRLMRunner(Script("FINAL(3)"), system_prompt=recorded_with).run(LOG, "q", trace=tmp_path / "t.jsonl")
    script = Script("FINAL(4)")
    result = LocalRLMRunner(script).resume(tmp_path / "t.jsonl")
    assert (result.final_answer, result.iterations, script.turns) == ("3", turns, [])
    assert rlmenv.replay_trace(tmp_path / "t.jsonl").matches


def test_a_model_that_was_trained_on_the_bare_briefing_gets_the_messages_of_the_first_release():
    files, script = {f"{n}.log": LOG for n in range(6)}, Script(repl("0"), repl("0"), repl("'x' * 3000"), "FINAL(1)")
    LocalRLMRunner(script, system_prompt=BARE, max_iterations=3).run(files, "How many?", context_name="logs")
    keys = ", ".join(f"'{n}.log' (17,890)" for n in range(5))
    assert [message["content"] for message in script.turns[-1] if message["role"] != "assistant"] == [
        "Answer by running Python on `context`. End with FINAL.",
        f"`context` is a dict of 6 entries, 107,340 characters in all. Keys, with their lengths: {keys}, ...\n"
        "Question: How many?",
        "Output:\n0",
        "Output:\n0",
        f"Output:\n'{'x' * 1191}\n[... 610 characters omitted ...]\n{'x' * 1199}'\n\n"
        "You have run out of REPL iterations. Give your best answer now, from what you have seen: "
        "write FINAL(the answer), or FINAL_VAR(name) if a variable holds it.",
    ]


@pytest.mark.parametrize(
    ("context", "options", "shown"),
    [
        (LOG, {}, []),
        ("The soup that we had was cold.\n" * 99, {}, ["classify"]),
        ("The soup that we had was cold.\n" * 99, {"max_depth": 0}, []),
        ({"a": LOG, "b": TABLE}, {}, ["rlm_query"]),
        ({"a": LOG, "b": TABLE}, {"max_depth": 1}, []),
        ({"a": STORY, "b": TABLE}, {}, []),
    ],
    ids=range(6),
)
def test_a_small_model_is_shown_sub_calls_only_where_they_would_serve(context, options, shown):
    text = str(Prompter(context, "q", system_prompt=COMPACT, **options).messages)
    assert [name for name in ("classify", "rlm_query") if name in text] == shown


EXAMPLE_INPUTS = {
    Format.PROSE: "The mill?\n\nThe harbor.",
    Format.LINES: "day 14 shed:B (5) door open",
    Format.TABLE: "park,species,height,review\nElm,oak,3,Cold",
    Format.JSON_LINES: "".join(
        f'{{"shelf": "{shelf}", "year": 1, "author": {{"born": "Cork"}}, "review": "Cold"}}\n'
        for shelf in ("poetry", "travel")
    ),
    Format.JSON: '{"crates": [{"kg": 12}]}',
    Format.FILES: {"leek.md": "Stir."},
    Format.VALUE: {"crates": [{"kg": 12}]},
}


@pytest.mark.parametrize(("format", "children"), [*((format, False) for format in Format), (Format.FILES, True)])
def test_each_worked_example_runs_by_itself(format, children):
    messages = worked_examples(format, subcalls=True, children=children)
    with LocalREPLEnv(llm_query_fn=lambda prompt: "something else" if "label" in prompt else "4.2") as env:
        for message in messages[1::2]:
            env.reset(context=EXAMPLE_INPUTS[format])
            [code] = extract_code_blocks(message["content"])
            result = env.execute(code).observation.result
            assert result.success and not result.stderr, code


ASTRAY = [
    "FINAL(3)",
    "Let me think.",
    repl("n = context.count('warn')\nn") + "\n" + repl("oops"),
    "<think>Again.</think>" + repl("n"),
    repl("n"),
    "FINAL(n)",
]


@pytest.mark.parametrize("prompt", [None, COMPACT, BARE, "Mine."], ids=["full", "compact", "bare", "own"])
@pytest.mark.parametrize("limits", [{"max_iterations": 5, "max_llm_calls": 50}, {"max_depth": 1}])
def test_a_prompter_writes_exactly_what_the_runner_sends(prompt, limits):
    def today() -> str:
        """Give the date."""

    replies, sent = ASTRAY[prompt == BARE :], []
    options = {"system_prompt": prompt, "tools": [today], "sub_context_window": 9000, **limits}

    def model(messages):
        assert not is_subcall(messages)
        sent.append(messages)
        return Reply(replies[len(sent) - 1], 100, 10)

    result = LocalRLMRunner(model, **options).run(LOG, "How many?", context_name="app.log", output_type=int)

    prompter = Prompter(LOG, "How many?", context_name="app.log", output_type=int, **options)
    with LocalREPLEnv() as env:
        env.reset(context=LOG)
        for turn, reply in enumerate(replies, 1):
            assert prompter.messages == sent[turn - 1]
            observations = [env.step(action).observation for action in prompter.read(reply)]
            if turn < len(replies):
                prompter.observe(observations, used=Usage(turn, 100 * turn, 10 * turn))
    assert observations[-1].metadata["final_answer"] == result.final_answer == "0"


def test_a_prompter_that_is_used_out_of_turn_says_what_to_call():
    prompter = Prompter(LOG, "q")
    with pytest.raises(rlmenv.EpisodeError, match=re.escape("read(reply)")):
        prompter.observe([])
    prompter.read("Hmm.")
    with pytest.raises(rlmenv.EpisodeError, match=re.escape("observe(observations)")):
        prompter.read("Hmm.")
