"""Small rubrics and steps that the tests build from."""

import asyncio
import inspect

from rlmenv import ExponentialDiscountingTrajectoryRubric, LLMClient, REPLObservation, Rubric


class Fixed(Rubric):
    def __init__(self, value=1.0):
        super().__init__()
        self.value = value
        self.calls = 0

    def forward(self, action, observation):
        self.calls += 1
        if isinstance(self.value, Exception):
            raise self.value
        return self.value


class AsyncFixed(Fixed):
    async def forward(self, action, observation):
        await asyncio.sleep(0)
        return super().forward(action, observation)


class Length(ExponentialDiscountingTrajectoryRubric):
    def score_trajectory(self, trajectory):
        return len(trajectory)


class Scripted(LLMClient):
    def __init__(self, reply):
        super().__init__()
        self.reply = reply
        self.prompts = []

    async def complete(self, prompt, **kwargs):
        self.prompts.append(prompt)
        await asyncio.sleep(0)
        if isinstance(self.reply, Exception):
            raise self.reply
        return self.reply


def ending(answer):
    return REPLObservation(done=True, metadata={"final_answer": answer})


async def call(rubric, observation=None):
    result = rubric(None, observation)
    return await result if inspect.isawaitable(result) else result
