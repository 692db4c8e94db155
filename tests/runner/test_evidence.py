"""`cite`, from a cell to the result, the rubric and the trace."""

from rlmenv import Evidence, LocalREPLEnv, LocalRLMRunner, replay_trace, rescore_trace
from tests.support.scripts import Script, by_task, repl

CONTEXT = {"a.txt": "Deck.\nThe cook is Fleece.\n", "b.txt": "The mate is Starbuck.\n"}
COOK, MATE = Evidence("a.txt", 2, "The cook is Fleece."), Evidence("b.txt", 1, "The mate is Starbuck.")
CHILD = repl("""
cite('The mate is Starbuck.')
try:
    cite(context)
except ValueError:
    FINAL('refused')""")


def cited(action, observation):
    return float(len(observation.metadata.get("evidence", ())))


def test_a_childs_citation_is_checked_against_the_roots_input_and_survives_a_resume(tmp_path):
    def model(messages):
        if "Task: kid" in messages[1]["content"]:
            return CHILD
        first = "print(cite('The cook is Fleece.'))\nsaid = rlm_query('kid', context='The cook is Pip.')"
        return repl(first if len(messages) == 2 else "cite('The cook is Fleece.')\nFINAL(said)")

    trace = tmp_path / "run.jsonl"
    result = LocalRLMRunner(model, rubric=cited).run(CONTEXT, "Who cooks?", trace=trace)
    assert (result.final_answer, result.evidence, result.reward) == ("refused", [COOK, MATE], 2.0)
    assert "a.txt, line 2" in result.messages[3]["content"]
    assert replay_trace(trace).matches and rescore_trace(trace, cited).reward == 2.0
    resumed = LocalRLMRunner(Script("unused"), rubric=cited).resume(trace)
    assert (resumed.evidence, resumed.reward) == ([COOK, MATE], 2.0)


def test_each_question_has_its_own_evidence_and_a_passage_prints_its_place():
    model = Script(repl("print(found := find_passages('cook'))"), repl("FINAL(cite(found[0]))"), repl("FINAL(1)"))
    with LocalRLMRunner(model).conversation("The cook is Fleece.", context_name="a.txt") as conversation:
        assert conversation.ask("Who?").evidence == [Evidence("a.txt", 1, "The cook is Fleece.")]
        assert conversation.ask("And?").evidence == []
    assert "[a.txt, line 1] The cook" in model.heard(1) and "`cite(quote)`" in model.heard(0)


def test_an_environments_rubric_sees_its_own_branchs_evidence():
    with LocalREPLEnv(rubric=cited, sub_model=by_task(kid=CHILD), rlm_max_depth=2) as env:
        env.reset(context=CONTEXT)
        assert env.execute("cite('The cook is Fleece.')").reward == 1.0
        with env.fork() as branch:
            assert branch.execute("rlm_query('kid', context='Invented.')").reward == 2.0
        failed = env.execute("cite(7)")
        assert failed.reward == 1.0 and failed.observation.result.exception.startswith("TypeError")


def test_a_citation_that_breaks_the_rubric_is_forfeited_and_is_no_outage():
    def fragile(action, observation):
        return 1 / (1 - cited(action, observation))

    result = LocalRLMRunner(Script(repl("FINAL(cite('Deck.'))")), rubric=fragile).run(CONTEXT, "Where?")
    assert result.outage is None and result.reward <= 0 and "ZeroDivisionError" in result.forfeit


def test_a_tool_or_a_variable_called_cite_is_left_alone():
    def cite(number):
        return number + 1

    assert LocalRLMRunner(Script(repl("FINAL(cite(1))")), tools=[cite]).run("", "Go.").final_answer == "2"
    assert LocalRLMRunner(Script(repl("cite = 3"), repl("FINAL(cite)"))).run("", "Go.").final_answer == "3"
