"""OpenEnv's task routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel

from rlmenv.server.bodies import json_response


class Split(BaseModel):
    split: str


class TaskIndex(Split):
    index: int


class TaskRange(Split):
    start: int | None = None
    stop: int | None = None


def add_task_routes(app: FastAPI, name: str, provider: Callable[..., Awaitable[Any]]) -> None:
    """`provider(method, *arguments)` calls one of the methods of OpenEnv's `TaskProvider`."""

    async def ask(env_name: str, method: str, *arguments: Any) -> Any:
        if env_name.lower() != name.lower():
            raise HTTPException(404, f"This server's only environment is {name!r}.")
        try:
            return await provider(method, *arguments)
        except NotImplementedError:
            raise HTTPException(501, f"This server offers no tasks: its environment has no {method}().") from None
        except (LookupError, ValueError) as error:
            raise HTTPException(400, str(error)) from None

    @app.get("/list_environments", tags=["Tasks"])
    async def list_environments() -> Response:
        return json_response([name])

    @app.get("/{env_name}/splits", tags=["Tasks"])
    async def list_splits(env_name: str) -> Response:
        return json_response([_described(split) for split in await ask(env_name, "list_splits")])

    @app.post("/{env_name}/tasks", tags=["Tasks"])
    async def list_tasks(env_name: str, body: Split) -> Response:
        return json_response({"tasks": await ask(env_name, "list_tasks", body.split), "env_name": name})

    @app.post("/{env_name}/num_tasks", tags=["Tasks"])
    async def num_tasks(env_name: str, body: Split) -> Response:
        return json_response({"num_tasks": await ask(env_name, "num_tasks", body.split)})

    @app.post("/{env_name}/task", tags=["Tasks"])
    async def get_task(env_name: str, body: TaskIndex) -> Response:
        return json_response({"task": await ask(env_name, "get_task", body.split, body.index)})

    @app.post("/{env_name}/task_range", tags=["Tasks"])
    async def get_task_range(env_name: str, body: TaskRange) -> Response:
        return json_response({"tasks": await ask(env_name, "get_task_range", body.split, body.start, body.stop)})


def _described(split: Any) -> Any:
    if not isinstance(split, str):
        return split
    return {"name": split, "type": split if split in ("train", "test") else "validation"}
