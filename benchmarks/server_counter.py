"""Serve one trivial environment with rlmenv or with OpenEnv, each as its own documentation says.

python benchmarks/server_counter.py rlmenv|openenv PORT
"""

import sys

framework, port = sys.argv[1], int(sys.argv[2])
if framework == "rlmenv":
    from rlmenv import Action, Environment, Observation, State, create_app
else:
    from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Add(Action):
    amount: int = 0


class Total(Observation):
    total: int = 0


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    total = 0

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.total = 0
        return Total()

    def step(self, action, timeout_s=None, **kwargs):
        self.total += action.amount
        return Total(total=self.total, reward=1.0)

    @property
    def state(self):
        return State()


app = create_app(Counter, Add, Total, max_concurrent_envs=128)
if framework == "rlmenv":
    from rlmenv.server import run

    run(app, port=port)
else:
    import uvicorn

    uvicorn.run(app, port=port, log_level="warning")
