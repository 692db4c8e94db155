"""The tree behind `rubric_state.json`, which holds what `describe(tree(tuned=True))` gave in the first release."""

import asyncio

from rlmenv import (
    CodeBlockResult,
    CodeExecutionRubric,
    CustomMetricRubric,
    ExactMatchRubric,
    ExponentialDiscountingTrajectoryRubric,
    FuzzyMatchRubric,
    Gate,
    LLMJudge,
    NumericRubric,
    OolongRubric,
    REPLAction,
    REPLObservation,
    REPLRubric,
    Rubric,
    RubricDict,
    RubricList,
    Sequential,
    SetF1Rubric,
    TokenF1Rubric,
    WeightedSum,
)

STEPS = [
    (REPLAction(code="print(1)"), REPLObservation()),
    (REPLAction(code="1 / 0"), REPLObservation(result=CodeBlockResult(success=False))),
    (REPLAction(code="FINAL(41)"), REPLObservation(done=True, metadata={"final_answer": "41"})),
]


class Grader:
    async def complete(self, prompt):
        return "MARK=4" if "against 42" in prompt else "Score: 0.125"


class Brevity(ExponentialDiscountingTrajectoryRubric):
    def score_trajectory(self, trajectory):
        return 1 / len(trajectory)


class Best(Rubric):
    """A user's parent, which saves its own state without `super()`."""

    def __init__(self, bonus, normalize):
        self.bonus = bonus
        self.by_name = RubricDict({"exact": ExactMatchRubric(normalize), "oolong-1.0": Gate(OolongRubric(), bonus)})
        self.others = RubricList([FuzzyMatchRubric(), SetF1Rubric(), TokenF1Rubric()])

    def forward(self, action, observation):
        return self.bonus + max(part(action, observation) for part in [*self.by_name.values(), *self.others])

    def state_dict(self):
        return {"bonus": self.bonus}

    def load_state_dict(self, state):
        self.bonus = state.get("bonus", self.bonus)


class Stateful:
    """Not a `Rubric`, but a callable with episode state."""

    def __init__(self, value):
        self.value = value

    def __call__(self, action, observation):
        return self.value

    def reset(self):
        pass

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def is_short(action, observation):
    return len(action.code) < 20


def same_length(expected, predicted):
    return len(expected) == len(predicted)


def tree(*, tuned):
    """The same shape either way. No setting of the tuned tree has the value that it has in the other."""

    def given(**settings):
        return settings if tuned else {}

    judge = LLMJudge(
        "Mark {answer} against {expected}." if tuned else "{action}",
        Grader(),
        **given(score_pattern=r"MARK=(\d+)", default_score=0.25, normalize=False, scale=5, on_error="default"),
    )
    outcome = Sequential(
        Gate(NumericRubric(**given(tolerance=1, rel_tolerance=0.01)), **given(threshold=0.5)),
        WeightedSum(
            [judge, Best(0.125 if tuned else 1.0, normalize=not tuned), CustomMetricRubric(same_length)],
            [0.5, 0.375, 0.125] if tuned else [1, 0, 0],
        ),
    )
    process = CodeExecutionRubric(**given(success_reward=0.015625, error_penalty=-0.25))
    return WeightedSum(
        [
            REPLRubric(outcome, process, **given(failure_reward=-1)),
            Brevity(**given(gamma=0.5, intermediate_reward=0.03125)),
            is_short,
            Stateful(0.75 if tuned else 0.0),
        ],
        [0.625, 0.25, 0.0625, 0.0625] if tuned else [0.25] * 4,
    )


def released_fields(score):
    """The first release did not report what a judge spent."""
    kept = {name: value for name, value in score.items() if name != "usage"}
    return kept | {"children": [released_fields(child) for child in score["children"]]}


def describe(rubric):
    """The parts and state that identify an evaluation folder's rubric, and the scores of one episode."""
    rubric.reset()
    rubric.set_expected(42)
    return {
        "parts": [[name, type(part).__name__] for name, part in rubric.named_rubrics()],
        "state": rubric.state_dict(),
        "scores": [released_fields(asyncio.run(rubric.evaluate(*step)).to_dict()) for step in STEPS],
        "step_rewards": rubric.rubric_1.compute_step_rewards(),
    }
