"""Run, serve and train Recursive Language Models.

The public names are in `__init__.pyi`, and load on first use: sandbox workers import this package too, and pay for
every module on each fork.
"""

__version__ = "0.2.0"

_homes: dict[str, str] = {}


def _public_names() -> dict[str, str]:
    """The module that each public name comes from."""
    if not _homes:
        with open(f"{__path__[0]}/__init__.pyi", encoding="utf-8") as stub:
            imports = [line.split() for line in stub if line.startswith("from ")]
        _homes.update({name: module for _, module, _, name, *_ in imports})
    return _homes


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__all__":
        return sorted(_public_names())
    if name not in _public_names():
        raise AttributeError(f"module 'rlmenv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_homes[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names()})
