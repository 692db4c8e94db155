"""Only the provider's own codes and words decide what an error is."""

import html
import json
import random

import pytest

from rlmenv.llm.http_errors import AttemptError, Cause, RequestRules

BAIT = [
    *("insufficient_quota", "Invalid API key", "model x.y not found", "rate limit", "was flagged", "content_filter"),
    *("maximum context length", "This model's maximum context length is 8192 tokens", "request too large"),
    *("Your credit balance is too low", "exceeded your current quota", "model_not_found", "unknown model"),
    *("temperature is not supported", "\temperature", "max_tokens must be at most 1", "System role not supported"),
    '"}, "code": "insufficient_quota',
]
ECHOES = [
    lambda prompt: prompt,
    lambda prompt: f"Cannot take: {prompt}",
    lambda prompt: f"Cannot take {prompt!r}",
    lambda prompt: f"Cannot take {json.dumps(prompt)}",
    lambda prompt: f"Cannot take {html.escape(prompt)}",
    lambda prompt: "Cannot take " + " ".join(prompt.upper().split()),
    lambda prompt: f"Cannot take {prompt[:23]}...{prompt[-23:]}",
    lambda prompt: [{"type": "value_error", "input": prompt}],
]


def read(status, message, sent, **fields):
    return AttemptError.from_response(status, json.dumps({"error": {"message": message, **fields}}), {}, [sent])


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 429, 500, 503])
def test_an_echo_changes_neither_the_cause_nor_the_rules(status):
    draw, plain = random.Random(status), read(status, "No.", "hi")
    for _ in range(40):
        prompt = draw.choice([" ", "\n", ". "]).join(draw.sample(BAIT, draw.randint(1, 3)))
        prompt = prompt.replace(" ", draw.choice([" ", " ", "  ", "\n"]))
        for echo in ECHOES:
            failure = read(status, echo(prompt), prompt)
            assert failure.cause is plain.cause, echo(prompt)
            assert RequestRules().after(failure.detail, 256, [prompt]) == RequestRules(), echo(prompt)


@pytest.mark.parametrize(
    ("status", "message", "fields", "cause"),
    [
        (429, "Pay.", {"code": "insufficient_quota"}, Cause.QUOTA),
        (400, "Pay.", {"details": {"error_code": "enforced_spend_limit_reached"}}, Cause.QUOTA),
        (400, "No.", {"details": [{"reason": "API_KEY_INVALID"}]}, Cause.KEY),
        (403, "No.", {"code": "model_not_found"}, Cause.NOT_FOUND),
        (400, "No.", {"type": "exceed_context_size_error"}, Cause.WINDOW),
        (400, "Not allowed by our safety system.", {"code": "content_policy_violation"}, Cause.WITHHELD),
        (403, "No.", {"metadata": {"flagged_input": "insufficient_quota"}}, Cause.WITHHELD),
        (400, "Provider returned error", {"metadata": {"raw": "prompt is too long: 9 > 8"}}, Cause.WINDOW),
        (400, "This model's maximum context length is 8192 tokens", {}, Cause.WINDOW),
        (429, "Request too large for m in organization o on tokens per min", {}, Cause.ACCOUNT_LIMIT),
        (400, "x" * 50_000, {"code": "context_length_exceeded"}, Cause.WINDOW),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_prompt_cannot_hide_a_cause_by_containing_its_words(status, message, fields, cause):
    assert read(status, message, " ".join(BAIT), **fields).cause is cause


@pytest.mark.parametrize(
    ("refusal", "rules"),
    [
        ("Unsupported value: 'temperature' does not support 0.0 with this model.", {"takes_temperature": False}),
        ("temperature: Extra inputs are not permitted", {"takes_temperature": False}),
        ("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", {"limit_renamed": True}),
        ("max_tokens: 256 > 100, which is the maximum", {"longest_reply": 100}),
        ("System role not supported", {"takes_system": False}),
    ],
)
def test_a_prompt_on_the_same_subject_does_not_hide_a_lesson(refusal, rules):
    prompt = "The system's temperature was 100, which is not supported by the extra data. Set max_tokens."
    assert RequestRules().after(refusal, 256, [prompt]) == RequestRules(**rules)
