"""A two-player game that keeps its own reward, while its rubric collects the moves and shares out the credit.

Players take one to three stones in turn, and whoever takes the last one wins.
Run it with `python examples/nim_game.py`.
"""

import random
from typing import Any

from pydantic import Field

from rlmenv import Action, Environment, EpisodeError, ExponentialDiscountingTrajectoryRubric, Observation, State

MOST_STONES_A_TURN = 3


class Take(Action):
    stones: int = Field(default=1, ge=1, le=MOST_STONES_A_TURN)


class Pile(Observation):
    stones: int = 0
    winner: str | None = None


class WinCredit(ExponentialDiscountingTrajectoryRubric):
    def score_trajectory(self, trajectory: list[tuple[Take, Pile]]) -> float:
        _, last = trajectory[-1]
        return {"agent": 1.0, "opponent": -1.0, None: 0.0}[last.winner]


def best_move(stones: int) -> int:
    """The move that leaves a multiple of four, or 0 if there is none."""
    return stones % (MOST_STONES_A_TURN + 1)


class NimEnvironment(Environment[Take, Pile, State]):
    """The opponent punishes any mistake, and otherwise plays at random."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, stones: int = 13, gamma: float = 0.9) -> None:
        super().__init__(rubric=WinCredit(gamma=gamma))
        self._start = stones
        self._stones = 0
        self._random = random.Random()
        self._state = State()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Pile:
        self._reset_rubric()
        self._random.seed(seed)
        self._stones = self._start
        self._state = State(episode_id=episode_id)
        return Pile(stones=self._stones)

    def step(self, action: Take, timeout_s: float | None = None, **kwargs: Any) -> Pile:
        if self._stones == 0:
            raise EpisodeError("No game is in progress. Call reset() first.")
        if action.stones > self._stones:
            raise ValueError(f"Cannot take {action.stones} stones from a pile of {self._stones}.")
        self._state.step_count += 1
        winner = self._play(action.stones)
        observation = Pile(stones=self._stones, winner=winner, done=winner is not None, reward=float(winner == "agent"))
        self._apply_rubric(action, observation)  # The value is dropped: the rubric only collects.
        if observation.done:
            observation.metadata["step_rewards"] = self.rubric.compute_step_rewards()
        return observation

    @property
    def state(self) -> State:
        return self._state

    def _play(self, stones: int) -> str | None:
        """Make the agent's move and the reply to it. Gives the winner, if there is one."""
        self._stones -= stones
        if self._stones == 0:
            return "agent"
        self._stones -= best_move(self._stones) or self._random.randint(1, MOST_STONES_A_TURN)
        return "opponent" if self._stones == 0 else None


if __name__ == "__main__":
    env = NimEnvironment()
    for name, policy in [("careful", best_move), ("timid", lambda stones: 1)]:
        pile = env.reset(seed=0)
        while not pile.done:
            pile = env.step(Take(stones=policy(pile.stones)))
        credit = [round(reward, 3) for reward in pile.metadata["step_rewards"]]
        print(f"{name}: {pile.winner} wins, reward {pile.reward}, credit {credit}")
