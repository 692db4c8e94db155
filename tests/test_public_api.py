"""Pin what programs may rely on: names, signatures, options and command-line flags.

After adding to any of them, run `python -m tests.test_public_api` and read the diff of `public_api.txt`. A released
line may gain an optional argument. It may not go, or change in any other way.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import typer.main

from rlmenv import LocalRLMRunner, REPLEnvironment
from rlmenv.cli.main import app
from rlmenv.options import flatten_options

PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parent.parent / "docs" / "api"
PACKAGES = ("eval", "rubrics", "rubrics.audit", "server", "tasks", "train", "viewer")
MODULES = ["rlmenv", *(f"rlmenv.{name}" for name in PACKAGES)]
ONLY_HANDED_OUT = {"Conversation", "HookHandle", "REPLTools", "Sandbox"}  # Users never call their constructors.
FOR_SUBCLASSES = re.compile(r"_apply_|_reset_rubric")
PROTOCOLS = re.compile(r"__(call|a?enter|a?exit|len|iter|contains|[gs]etitem|add|sub)__")


def public_objects():
    """Each by its shortest name."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not any(known.endswith(f".{name}") and value is getattr(module, name) for known, value in found.items()):
                found[f"{module.__name__}.{name}"] = getattr(module, name)
    return found


class Shown(str):
    __repr__ = str.__str__


def shown(default):
    """Plain values are part of the contract. The wording of a prompt, or the `repr` of an object, is not."""
    plain = isinstance(default, bool | int | float | str | None) or default == ()
    default = default.value if isinstance(default, enum.Enum) else default
    return Shown(repr(default) if plain and len(repr(default)) < 60 else "...")


def signature(function):
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and (each.name[0] != "_" or each.kind is each.VAR_KEYWORD)
    ]
    return f"{inspect.Signature(parameters)}{' async' if inspect.iscoroutinefunction(function) else ''}"


def class_lines(name, cls, public):
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    if issubclass(cls, enum.Enum):
        yield f"{name}: {', '.join(f'{member.name}={member.value!r}' for member in cls)}"
        return
    is_built = inspect.isfunction(cls.__init__) and cls.__name__ not in ONLY_HANDED_OUT
    builder = cls if hasattr(cls, "__signature__") else cls.__init__  # Pythons differ on when `__new__` speaks for it.
    yield f"{name}{signature(builder) if is_built else ''}" + "".join(f" < {base.__name__}" for base in bases)
    ours = [each for each in cls.__mro__ if each.__module__.startswith("rlmenv") and each not in bases]
    for member in sorted({member for each in ours for member in vars(each)} - {"model_config"}):
        value = getattr(cls, member)
        if member[0] == "_" and not FOR_SUBCLASSES.match(member) and not PROTOCOLS.fullmatch(member):
            continue
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield f"{name}.{member}{'' if member.startswith('__') else signature(value)}"
        elif member not in getattr(cls, "__dataclass_fields__", ()):
            yield f"{name}.{member}"


def command_lines():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for parameter in command.params:
            variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
            yield " ".join(["rlmenv", name, *parameter.opts, *parameter.secondary_opts, *map("${}".format, variables)])


def surface():
    objects = public_objects()
    public = [value for value in objects.values() if inspect.isclass(value)]
    for name, value in sorted(objects.items()):
        if inspect.isclass(value):
            yield from class_lines(name, value, public)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")
    for owner in (REPLEnvironment(), LocalRLMRunner(lambda messages: "")):
        for option, default in sorted(flatten_options(owner.options).items()):
            if option != "max_depth":  # The runner's signature has it, and the environment's is `rlm_max_depth`.
                yield f"{type(owner).__name__} option {option}={shown(default)}"
    yield from command_lines()


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines(), __doc__


def test_the_reference_has_every_public_name_once():
    pages = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(public_objects())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
