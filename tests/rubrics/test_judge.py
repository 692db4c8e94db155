import asyncio
import json
from pathlib import Path

import pytest

from rlmenv import LLMJudge, ModelAccessError, ModelUnavailableError, OpenAIClient, REPLAction
from tests.rubrics.parts import Scripted, ending
from tests.support.model_server import ModelServer, Response

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/verdicts.jsonl").read_text().splitlines()]


def judge(reply, template="Grade {action}", **options):
    return LLMJudge(template, Scripted(reply), **options)


@pytest.mark.filterwarnings("ignore:LLMJudge clamped")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["verdict"])
async def test_case(case):
    assert await judge(case["verdict"])(None, None) == pytest.approx(case["score"])


@pytest.mark.parametrize(("reply", "value"), [("7", 0.7), ("Score: 1", 0.1), ("4/5", 0.8), ("85%", 0.85)])
async def test_scale(reply, value):
    assert await judge(reply, scale=10)(None, None) == pytest.approx(value)


async def test_a_verdict_beyond_the_scale_is_clamped_with_a_warning():
    with pytest.warns(UserWarning, match="scale=10"):
        score = await judge("7").evaluate(None, None)
    assert (score.value, score.status) == (1.0, "scored")
    assert await judge("7", normalize=False)(None, None) == 7.0


async def test_a_pattern_replaces_the_reader():
    assert await judge("Score: 1. GRADE=4", score_pattern=r"GRADE=(\S+)", scale=5)(None, None) == 0.8
    assert (await judge("GRADE=nan", score_pattern=r"GRADE=(\S+)").evaluate(None, None)).status == "failed"


async def test_an_unreadable_verdict_is_marked_and_logged(caplog):
    score = await judge("No idea.", default_score=0.25).evaluate(None, None)
    assert (score.value, score.status) == (0.25, "failed")
    assert "No idea." in score.as_metadata()["failed_scores"]["LLMJudge"]
    assert "No idea." in caplog.text


async def test_an_outage_raises_unless_told_otherwise():
    with pytest.raises(ModelUnavailableError):
        await judge(ModelUnavailableError("down"))(None, None)
    score = await judge(ModelUnavailableError("down"), on_error="default").evaluate(None, None)
    assert (score.value, score.status, score.reason) == (0.0, "failed", "the model call failed: down")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ('{action.code} as {"a": {"score": 1}}', '{observation} {0} as {"a": {"score": 1}}'),
        ('{action.code} as {{"score": 1}}', '{observation} {0} as {"score": 1}'),
        ('{"answer": {answer!r}} {} {', "{\"answer\": '{expected}'} {} {"),
        (r"{answer} = {expected}? \boxed{x}", r"{expected} = 0? \boxed{x}"),
        ("{observation.metadata[final_answer]}", "{expected}"),
    ],
)
async def test_braces_do_no_harm(template, prompt):
    client = Scripted("1")
    rubric = LLMJudge(template, client)
    rubric.set_expected(0)
    await rubric(REPLAction(code="{observation} {0}"), ending("{expected}"))
    assert client.prompts == [prompt]


async def test_a_misspelt_placeholder_is_reported():
    with pytest.raises(ValueError, match="acton"):
        await judge("1", "Grade {acton}")(None, None)
    with pytest.warns(UserWarning, match="question"):
        await judge("1", "Grade {action} on {question}")(None, None)


async def test_a_judge_that_needs_the_expected_answer_is_skipped_without_it():
    client = Scripted("1")
    rubric = LLMJudge("{answer} or {expected}", client)
    assert (await rubric.evaluate(None, ending("a"))).status == "skipped"
    assert client.prompts == []


@pytest.mark.parametrize(
    "option", [{"scale": 0}, {"on_error": "skip"}, {"score_pattern": "("}, {"max_concurrency": 0}, {"cache": -1}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"LLMJudge: {next(iter(option))}"):
        judge("1", **option)


async def test_clones_share_one_bound():
    class Crowded:
        now = peak = 0

        async def complete(self, prompt):
            self.now += 1
            self.peak = max(self.peak, self.now)
            await asyncio.sleep(0.001)
            self.now -= 1
            return "1"

    client = Crowded()
    rubric = LLMJudge("{action}", client, max_concurrency=3)
    assert await asyncio.gather(*(rubric.clone()(number, None) for number in range(12))) == [1.0] * 12
    assert client.peak == 3


async def test_the_cache_joins_equal_prompts_is_bounded_and_keeps_no_failure():
    client = Scripted("?")
    rubric = LLMJudge("{action}", client, cache=2)
    await rubric("a", None)
    client.reply = "1"
    assert await asyncio.gather(*(rubric.clone()("a", None) for _ in range(5))) == [1.0] * 5
    for action in "bcca":
        await rubric(action, None)
    assert client.prompts == list("aabca")


async def test_a_hosted_judge(monkeypatch):
    with ModelServer(["Score: 8", Response("Bad key", status=401)]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        assert await LLMJudge("Grade {action}", "openai:grader", scale=10)("this", None) == 0.8
        assert (server.requests[0].model, server.requests[0].prompt) == ("grader", "Grade this")
        with pytest.raises(ModelAccessError):
            await LLMJudge("{action}", OpenAIClient(server.endpoint, server.port, "grader"))("this", None)
