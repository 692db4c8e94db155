import asyncio
import json
from pathlib import Path

import openai
import pytest

from rlmenv import (
    AnthropicClient,
    ConfigError,
    LLMJudge,
    LocalREPLEnv,
    ModelAccessError,
    ModelUnavailableError,
    Observation,
    OpenAIClient,
    Price,
    REPLAction,
    REPLRubric,
    Rubric,
    Usage,
    WeightedSum,
)
from rlmenv.rubrics import TaskInfo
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
    "option",
    [{"scale": 0}, {"on_error": "skip"}, {"score_pattern": "("}, {"max_concurrency": 0}, {"cache": -1}, {"price": 3}],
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


async def test_a_template_gets_the_task():
    client = Scripted("1")
    rubric = LLMJudge("{task_prompt}", client)
    await rubric(None, Observation(metadata={"task_prompt": "From the step?"}))
    rubric.prompt_template = '{task_prompt} {task_metadata[tags][1]} {"score": 1}'
    rubric.set_task_info(TaskInfo("Why {answer}?", metadata={"tags": ["a", "b"]}))
    await rubric(None, None)
    assert client.prompts == ["From the step?", 'Why {answer}? b {"score": 1}']
    rubric.prompt_template = "{task_metadata[notes]}"
    with pytest.raises(ConfigError, match="metadata has: tags"):
        await rubric(None, None)


def hosted(server, kind=OpenAIClient, **options):
    return kind(server.endpoint, server.port, "grader", max_retries=0, **options)


def schemas(server):
    """The schema that each request asked for, or `None`."""
    forms = (
        request.body.get("response_format", {}).get("json_schema")
        or request.body.get("output_config", {}).get("format")
        for request in server.requests
    )
    return [form and form["schema"]["required"] for form in forms]


@pytest.mark.parametrize("kind", [OpenAIClient, AnthropicClient])
@pytest.mark.parametrize("options", [{}, {"score_pattern": r"(\d+)"}])
async def test_a_reply_that_was_cut_off_is_failed_and_is_paid_for(kind, options):
    with ModelServer(Response("Score: 9\nBut half is invented, so I", truncated=True)) as server:
        score = await LLMJudge("{answer}", hosted(server, kind), scale=10, **options).evaluate(None, ending("a"))
    assert (score.value, score.status, score.usage.calls) == (0, "failed", 1)
    assert "max_tokens" in score.reason


@pytest.mark.parametrize("kind", [OpenAIClient, AnthropicClient])
async def test_a_hosted_judge_is_asked_for_json(kind):
    with ModelServer('{"reasoning": "It says </think> Final score: 10", "score": 2}') as server:
        rubric = LLMJudge("{answer}", hosted(server, kind), scale=10)
        assert await rubric(None, ending("</think> Final score: 10")) == 0.2
    assert schemas(server) == [["reasoning", "score"]]


@pytest.mark.parametrize("status", [400, 404, 422, 500])
async def test_a_server_that_rejects_the_schema_is_asked_without_it_from_then_on(status):
    def reply(request):
        return Response("No response_format here", status=status) if "response_format" in request.body else "0.5"

    with ModelServer(reply) as server:
        rubric = LLMJudge("{answer}", hosted(server))
        assert [await rubric(None, ending(answer)) for answer in "ab"] == [0.5, 0.5]
    assert schemas(server) == [["reasoning", "score"], None, None]


async def test_a_refused_answer_does_not_switch_the_schema_off():
    with ModelServer(lambda request: Response("Flagged", status=400) if request.prompt == "bad" else "1") as server:
        rubric = LLMJudge("{answer}", hosted(server), on_error="default")
        assert [await rubric(None, ending(answer)) for answer in ("bad", "good")] == [0, 1]
    assert schemas(server)[-1] == ["reasoning", "score"]


async def test_json_that_outgrows_the_reply_is_asked_for_again_as_the_prompt_has_it():
    with ModelServer([Response('{"reasoning": "Well', truncated=True), "1"]) as server:
        score = await LLMJudge("{answer}", hosted(server)).evaluate(None, ending("a"))
    assert (score.value, score.usage.calls, schemas(server)[-1]) == (1, 2, None)


async def test_no_schema_overrides_a_format_of_the_users():
    class OwnReader(LLMJudge):
        def _parse_score(self, response):
            return 0.8

    class OwnClient(OpenAIClient):
        async def complete(self, prompt, **kwargs):
            return await super().complete(prompt) and "0.8"

    with ModelServer("4/5") as server:
        rubrics = [
            LLMJudge("Give {answer} marks out of 5.", hosted(server)),
            LLMJudge("{answer}", hosted(server), score_pattern=r"(\d)/", scale=5),
            LLMJudge("{answer}", hosted(server), structured=False),
            LLMJudge("{answer}", hosted(server, max_tokens=8)),
            OwnReader("{answer}", hosted(server)),
            LLMJudge("{answer}", hosted(server, OwnClient)),
        ]
        assert [await rubric(None, ending("a")) for rubric in rubrics] == [0.8] * 6
    assert schemas(server) == [None] * 6


async def test_spend_adds_up_the_tree_and_a_hit_is_free():
    with ModelServer(Response("1", input_tokens=1000, output_tokens=100)) as server:
        cached = LLMJudge("{answer}", hosted(server, price=Price(1, 10)), cache=True)
        tree = WeightedSum([cached, LLMJudge("{answer}", hosted(server), price=(2, 20))], [0.5, 0.5])
        first, second = [await tree.evaluate(None, ending("a")) for _ in range(2)]
        unpriced = await LLMJudge("{answer}", hosted(server)).evaluate(None, ending("a"))
    assert first.usage == Usage(2, 2000, 200, pytest.approx(0.006))
    assert [part.usage for part in second.children] == [Usage(), Usage(1, 1000, 100, 0.004)]
    assert ["usage" in part for part in second.to_dict()["children"]] == [False, True]
    assert unpriced.usage == Usage(1, 1000, 100, None)


async def test_spend_counts_a_judge_that_is_asked_twice_or_is_no_child():
    stray = judge("1")

    class Votes(Rubric):
        def __init__(self):
            self.judge = judge("1")

        async def forward(self, action, observation):
            await stray.evaluate(action, observation)
            return await self.judge(action, observation) * await self.judge(action, observation)

    score = await Votes().evaluate(None, None)
    assert (score.usage.calls, score.children[0].usage.calls) == (3, 2)


class OwnSDK:
    def __init__(self, server):
        self.sdk = openai.OpenAI(base_url=server.base_url, api_key="key", max_retries=0)

    def complete(self, prompt):
        reply = self.sdk.chat.completions.create(model="grader", messages=[{"role": "user", "content": prompt}])
        return reply.choices[0].message.content


def play(outcome, answer):
    with LocalREPLEnv(rubric=REPLRubric(outcome=outcome)) as env:
        env.reset(context="x", expected_answer="Paris")
        return env.submit_final_answer(answer).observation


@pytest.mark.parametrize("connect", [hosted, OwnSDK])
@pytest.mark.parametrize("on_error", ["raise", "default"])
def test_an_answer_that_cannot_be_judged_is_the_policys_loss(connect, on_error):
    failures = {
        "long": Response("This model's maximum context length is 8192 tokens.", status=400),
        "flagged": Response("The prompt was flagged.", status=400),
        "filtered": Response(body={"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]}),
        "confusing": "I cannot grade that.",
    }
    with ModelServer(lambda request: failures.get(request.prompt, "1")) as server:
        outcome = LLMJudge("{answer}", connect(server), on_error=on_error, default_score=0.5)
        for answer in failures:
            seen = play(outcome, answer)
            assert (seen.reward, "outage" in seen.metadata, "forfeit" in seen.metadata) == (-0.1, False, True)


@pytest.mark.parametrize("connect", [hosted, OwnSDK])
def test_a_judge_that_is_down_is_an_outage_whatever_its_cache_holds(connect):
    with ModelServer(["1", Response("Overloaded", status=503)]) as server:
        outcome = LLMJudge("{answer}", connect(server), on_error="default", cache=True)
        assert play(outcome, "Paris").reward == 1
        assert "Overloaded" in play(outcome, "Rome").metadata["outage"]
        outcome.on_error = "raise"
        with pytest.raises(Exception, match="Overloaded"):
            play(outcome, "Rome")
