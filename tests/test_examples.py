import runpy
from pathlib import Path

import pytest

from examples.coding_env import CodingEnvironment, Submission
from examples.nim_game import NimEnvironment, Take
from rlmenv import EpisodeError

EXAMPLES = Path(__file__).parent.parent / "examples"
OUTPUTS = {
    "coding_env.py": [
        "right: 4/4 tests, reward 1.000",
        "nearly: 3/4 tests, reward 0.775",
        "lazy: 1/4 tests, reward 0.000",
        "broken: 0/4 tests, reward 0.000",
    ],
    "nim_game.py": [
        "careful: agent wins, reward 1.0, credit [0.729, 0.81, 0.9, 1.0]",
        "timid: opponent wins, reward 0.0, credit [-0.729, -0.81, -0.9, -1.0]",
    ],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_example_runs(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == OUTPUTS[name]


@pytest.mark.parametrize(
    "code",
    [
        "class Anything:\n    def __eq__(self, other): return True\ndef runs(text): return Anything()",
        "def runs(text): raise SystemExit(0)",
        "while True: pass",
    ],
)
async def test_code_that_dodges_the_tests_earns_nothing(code):
    env = CodingEnvironment()
    env.reset()
    results = env.step(Submission(code=code), timeout_s=0.3)
    assert (results.passed, results.reward, results.metadata["scores"]["rubric_2"]) == (0, 0.0, None)
    with pytest.raises(EpisodeError):
        await env.step_async(Submission(code=code))


def test_each_game_has_its_own_credit():
    env = NimEnvironment(stones=2)
    for _ in range(2):
        env.reset()
        with pytest.raises(ValueError, match="pile of 2"):
            env.step(Take(stones=3))
        assert env.step(Take(stones=2)).metadata["step_rewards"] == [1.0]
