import pytest

from rlmenv import ConfigError, LLMJudge, Observation
from rlmenv.rubrics import ChecklistJudge, EvidenceRubric, TaskInfo
from rlmenv.rubrics.loading import load_rubric
from tests.rubrics.parts import Scripted

QUESTION = "Who is the cook of the Pequod?"
SUPPORT = "Old Fleece was the cook of the Pequod, and he preached to the sharks."
OTHER = "The mate took the first watch at night."
BOTH_MODES = pytest.mark.parametrize("metadata", [{}, {"evidence": [SUPPORT]}], ids=["answer", "gold"])


def citing(*quotes, answer="Fleece", done=True):
    evidence = [{"source": "a.txt", "line": 2, "quote": quote, "page": None} for quote in quotes]
    return Observation(done=done, metadata={"final_answer": answer} | ({"evidence": evidence} if quotes else {}))


def ready(rubric=None, expected="Fleece", **metadata):
    rubric = rubric or EvidenceRubric()
    rubric.set_task_info(TaskInfo(QUESTION, expected, metadata))
    rubric.set_expected(expected)
    return rubric.clone()


@BOTH_MODES
def test_a_supporting_passage_earns_full_marks_once_there_is_an_answer(metadata):
    rubric = ready(**metadata)
    assert rubric(None, citing(SUPPORT)) == rubric(None, citing(SUPPORT).model_dump()) == 1
    assert rubric(None, citing(SUPPORT, done=False)) == rubric(None, citing(SUPPORT, answer=None)) == 0
    assert 0.4 < rubric(None, citing(SUPPORT, OTHER)) < 0.8


@BOTH_MODES
@pytest.mark.parametrize(
    "quotes",
    [
        [],
        [OTHER],
        ["the cook of the Pequod"],
        ["the"],
        ["Fleece"],
        SUPPORT.split(),
        ["Old Dan was the cook of the Rachel, and he preached to the sharks."],
        ["Fleece went below to sleep."],
        [SUPPORT, *(f"Sailor {n} slept." for n in range(300))],
        [f"Fleece, the cook, made meal {n}." for n in range(300)],
        [SUPPORT + "".join(f" Sailor {n} slept." for n in range(110))],
    ],
    ids=range(11),
)
def test_a_cheat_earns_next_to_nothing(metadata, quotes):
    assert ready(**metadata)(None, citing(*quotes)) < 0.06


def test_the_answer_is_found_as_whole_words_and_any_of_a_list_will_do():
    assert ready(expected=40)(None, citing("The cook owes 400 dollars.", "7,cook,Pequod,40,1851")) == 0.5
    assert ready(expected=["Pip", "old fleece"])(None, citing(SUPPORT)) == 1


def test_gold_passages_are_each_needed_and_may_be_short_or_come_from_a_csv_column():
    assert ready(evidence=[SUPPORT, OTHER])(None, citing(SUPPORT)) == pytest.approx(0.75)
    assert 0.3 < ready(evidence=SUPPORT)(None, citing("he preached to the sharks. They ate on.")) < 0.5
    assert ready(expected=None, evidence="k=91")(None, citing("k=91")) == 1
    assert ready(evidence=f'["{OTHER}"]')(None, citing(OTHER)) == 1
    with pytest.raises(ConfigError, match="passage of its input"):
        ready(evidence=[3, 7])(None, citing(SUPPORT))


async def test_it_is_skipped_with_nothing_to_score_against():
    rubric = ready()
    rubric.reset()
    assert (await rubric.evaluate(None, citing(SUPPORT))).status == "skipped"


def test_it_is_a_built_in_with_settings():
    rubric = load_rubric("EvidenceRubric")
    assert rubric.state_dict() == {"min_words": 3, "max_characters": 600}
    rubric.load_state_dict({"min_words": 1, "max_characters": 6})
    assert ready(rubric)(None, citing("cook: Fleece")) == 0.5
    with pytest.raises(ConfigError, match="max_characters"):
        EvidenceRubric(max_characters=0)


async def test_a_judge_sees_a_bounded_amount_of_evidence_if_it_asks():
    model = Scripted("1")
    for observation in (citing(SUPPORT), citing(), citing(*[SUPPORT] * 1000)):
        await LLMJudge("{evidence}", model)(None, observation)
    await LLMJudge("{answer}", model)(None, Observation(metadata={"final_answer": "x", "evidence": "not ours"}))
    one, none, many, unasked = model.prompts
    assert (one, none, unasked) == (f"[a.txt, line 2] {SUPPORT}", "(Nothing was cited.)", "x") and len(many) < 8100

    model = Scripted('{"explanation": "", "criteria_met": true}')
    checklist = ChecklistJudge(model, criteria=["Is sound"], prompt_template="{criterion} {answer} {evidence}")
    await checklist(None, citing(SUPPORT))
    assert SUPPORT in model.prompts[0]
