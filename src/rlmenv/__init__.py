"""Run, serve and train Recursive Language Models.

Names load on first use: sandbox workers import this package too, and pay for every module on each fork.
"""

TYPE_CHECKING = False  # Importing `typing` for this would cost every worker.

if TYPE_CHECKING:
    from rlmenv.client import (
        CapacityError,
        EnvClient,
        REPLEnv,
        ServerError,
        SessionLostError,
        SyncEnvClient,
        SyncREPLEnv,
    )
    from rlmenv.env.base import Environment, EnvironmentMetadata
    from rlmenv.env.local import LocalREPLEnv
    from rlmenv.env.repl import REPLEnvironment
    from rlmenv.errors import (
        BudgetExceededError,
        ConfigError,
        ContextWindowError,
        EpisodeError,
        InputError,
        ModelAccessError,
        ModelError,
        ModelTimeoutError,
        ModelUnavailableError,
        RLMEnvError,
        SandboxError,
        SubcallError,
    )
    from rlmenv.eval import EvalSummary, evaluate, evaluate_async
    from rlmenv.inputs import load_context
    from rlmenv.llm.anthropic import AnthropicClient
    from rlmenv.llm.base import LLMClient, Reply
    from rlmenv.llm.factory import create_llm_client, load_model
    from rlmenv.llm.local import LocalClient
    from rlmenv.llm.openai import OpenAIClient
    from rlmenv.replay import (
        Divergence,
        Replay,
        Rescored,
        replay_trace,
        replay_trace_async,
        rescore_trace,
        rescore_trace_async,
    )
    from rlmenv.rlm.backends import (
        BackendLimits,
        DirectLMBackend,
        LocalChildRLMBackend,
        RecursiveBackend,
        RecursiveController,
        create_server_recursive_controller,
    )
    from rlmenv.rlm.conversation import Conversation
    from rlmenv.rlm.messages import QueryMetadata, build_rlm_system_prompt, build_user_prompt, format_observations
    from rlmenv.rlm.prompts import (
        RLM_SYSTEM_PROMPT,
        RLM_SYSTEM_PROMPT_BARE,
        RLM_SYSTEM_PROMPT_COMPACT,
        RLM_SYSTEM_PROMPT_QWEN,
    )
    from rlmenv.rlm.replies import extract_code_blocks
    from rlmenv.rlm.result import ChildTrace, RLMRunResult
    from rlmenv.rlm.runner import LocalRLMRunner
    from rlmenv.rubrics import (
        CodeExecutionRubric,
        CustomMetricRubric,
        ExactMatchRubric,
        ExponentialDiscountingTrajectoryRubric,
        FuzzyMatchRubric,
        Gate,
        LLMJudge,
        NumericRubric,
        OolongRubric,
        OutcomeRubric,
        REPLRubric,
        Rubric,
        RubricDict,
        RubricList,
        Score,
        ScoreError,
        ScoreStatus,
        Sequential,
        SetF1Rubric,
        TokenF1Rubric,
        TrajectoryRubric,
        WeightedSum,
    )
    from rlmenv.rubrics.audit import audit_rubric
    from rlmenv.sandbox.guards import IsolationWarning
    from rlmenv.sandbox.options import SandboxOptions
    from rlmenv.sandbox.session import Sandbox
    from rlmenv.server.app import create_app, create_repl_app
    from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
    from rlmenv.trace.contexts import context_sha256
    from rlmenv.trace.reader import Trace, read_trace
    from rlmenv.trace.writer import TraceFile, TraceWriteError
    from rlmenv.types import (
        Action,
        CodeBlockResult,
        Observation,
        Price,
        REPLAction,
        REPLObservation,
        REPLState,
        State,
        StepResult,
        StopReason,
        Usage,
    )

__version__ = "0.1.0"

__all__ = [
    "RLM_SYSTEM_PROMPT",
    "RLM_SYSTEM_PROMPT_BARE",
    "RLM_SYSTEM_PROMPT_COMPACT",
    "RLM_SYSTEM_PROMPT_QWEN",
    "Action",
    "AnthropicClient",
    "BackendLimits",
    "BudgetExceededError",
    "CapacityError",
    "ChildTrace",
    "CodeBlockResult",
    "CodeExecutionRubric",
    "ConfigError",
    "ContextWindowError",
    "Conversation",
    "CustomMetricRubric",
    "DirectLMBackend",
    "Divergence",
    "EnvClient",
    "Environment",
    "EnvironmentMetadata",
    "EpisodeError",
    "EvalSummary",
    "ExactMatchRubric",
    "ExponentialDiscountingTrajectoryRubric",
    "FuzzyMatchRubric",
    "Gate",
    "InputError",
    "IsolationWarning",
    "LLMClient",
    "LLMJudge",
    "LocalChildRLMBackend",
    "LocalClient",
    "LocalREPLEnv",
    "LocalRLMRunner",
    "ModelAccessError",
    "ModelError",
    "ModelTimeoutError",
    "ModelUnavailableError",
    "NumericRubric",
    "Observation",
    "OolongRubric",
    "OpenAIClient",
    "OutcomeRubric",
    "Price",
    "QueryMetadata",
    "REPLAction",
    "REPLEnv",
    "REPLEnvironment",
    "REPLObservation",
    "REPLRubric",
    "REPLState",
    "RLMEnvError",
    "RLMRunResult",
    "RecursiveBackend",
    "RecursiveController",
    "Replay",
    "Reply",
    "Rescored",
    "Rubric",
    "RubricDict",
    "RubricList",
    "Sandbox",
    "SandboxError",
    "SandboxOptions",
    "Score",
    "ScoreError",
    "ScoreStatus",
    "Sequential",
    "ServerError",
    "SessionLostError",
    "SetF1Rubric",
    "State",
    "StepResult",
    "StopReason",
    "SubcallError",
    "SyncEnvClient",
    "SyncREPLEnv",
    "TaskSet",
    "TaskSpec",
    "TokenF1Rubric",
    "Trace",
    "TraceFile",
    "TraceWriteError",
    "TrajectoryRubric",
    "Usage",
    "WeightedSum",
    "audit_rubric",
    "build_rlm_system_prompt",
    "build_user_prompt",
    "context_sha256",
    "create_app",
    "create_llm_client",
    "create_repl_app",
    "create_server_recursive_controller",
    "evaluate",
    "evaluate_async",
    "extract_code_blocks",
    "format_observations",
    "load_context",
    "load_model",
    "load_tasks",
    "read_trace",
    "replay_trace",
    "replay_trace_async",
    "rescore_trace",
    "rescore_trace_async",
]

_HOMES = {
    "client": "CapacityError EnvClient REPLEnv ServerError SessionLostError SyncEnvClient SyncREPLEnv",
    "env.base": "Environment EnvironmentMetadata",
    "env.local": "LocalREPLEnv",
    "env.repl": "REPLEnvironment",
    "errors": (
        "BudgetExceededError ConfigError ContextWindowError EpisodeError InputError ModelAccessError "
        "ModelError ModelTimeoutError ModelUnavailableError RLMEnvError SandboxError SubcallError"
    ),
    "eval": "EvalSummary evaluate evaluate_async",
    "inputs": "load_context",
    "llm.anthropic": "AnthropicClient",
    "llm.base": "LLMClient Reply",
    "llm.factory": "create_llm_client load_model",
    "llm.local": "LocalClient",
    "llm.openai": "OpenAIClient",
    "replay": "Divergence Replay Rescored replay_trace replay_trace_async rescore_trace rescore_trace_async",
    "rlm.backends": (
        "BackendLimits DirectLMBackend LocalChildRLMBackend RecursiveBackend RecursiveController "
        "create_server_recursive_controller"
    ),
    "rlm.conversation": "Conversation",
    "rlm.messages": "QueryMetadata build_rlm_system_prompt build_user_prompt format_observations",
    "rlm.prompts": "RLM_SYSTEM_PROMPT RLM_SYSTEM_PROMPT_BARE RLM_SYSTEM_PROMPT_COMPACT RLM_SYSTEM_PROMPT_QWEN",
    "rlm.replies": "extract_code_blocks",
    "rlm.result": "ChildTrace RLMRunResult",
    "rlm.runner": "LocalRLMRunner",
    "rubrics": (
        "CodeExecutionRubric CustomMetricRubric ExactMatchRubric "
        "ExponentialDiscountingTrajectoryRubric FuzzyMatchRubric Gate LLMJudge NumericRubric "
        "OolongRubric OutcomeRubric REPLRubric Rubric RubricDict RubricList Score ScoreError "
        "ScoreStatus Sequential SetF1Rubric TokenF1Rubric TrajectoryRubric WeightedSum"
    ),
    "rubrics.audit": "audit_rubric",
    "sandbox.guards": "IsolationWarning",
    "sandbox.options": "SandboxOptions",
    "sandbox.session": "Sandbox",
    "server.app": "create_app create_repl_app",
    "tasks": "TaskSet TaskSpec load_tasks",
    "trace.contexts": "context_sha256",
    "trace.reader": "Trace read_trace",
    "trace.writer": "TraceFile TraceWriteError",
    "types": (
        "Action CodeBlockResult Observation Price REPLAction REPLObservation REPLState State StepResult "
        "StopReason Usage"
    ),
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    for home, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(import_module(f"rlmenv.{home}"), name)
            return value
    raise AttributeError(f"module 'rlmenv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
