import pytest

from rlmenv import ConfigError, SandboxOptions


@pytest.mark.parametrize(
    "option",
    [
        {"step_timeout_s": 0},
        {"step_timeout_s": float("nan")},
        {"memory_limit_mb": 15},
        {"memory_limit_mb": 2**31 + 1},
        {"memory_limit_mb": 64.0},
        {"max_output_length": "8"},
        {"max_output_length": True},
        {"max_output_length": 10_000_001},
        {"isolation": "docker"},
        {"readable_paths": "data"},
        {"readable_paths": {"."}},
        {"readable_paths": [b"."]},
        {"readable_paths": ["/no/such/folder"]},
        {"max_processes": 3},
        {"disk_limit_mb": 0},
        {"disk_limit_mb": None},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        SandboxOptions(**option)


def test_the_ends_of_each_range_are_accepted():
    for name, ends in {
        "memory_limit_mb": (16, 2**31),
        "max_output_length": (1, 10_000_000),
        "max_processes": (4, 2**31),
        "disk_limit_mb": (1, 2**31),
    }.items():
        assert tuple(getattr(SandboxOptions(**{name: end}), name) for end in ends) == ends


def test_readable_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert SandboxOptions(readable_paths=[".", "~", tmp_path]).readable_paths == (str(tmp_path),) * 3
