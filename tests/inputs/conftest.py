import pytest

from rlmenv import InputError, load_context
from rlmenv.inputs import load_inputs


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a mapping of files into a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write_files(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    return write_files


@pytest.fixture
def notices():
    return []


@pytest.fixture
def load(notices):
    return lambda *sources, **options: load_context(*sources, on_notice=notices.append, **options)


@pytest.fixture
def inputs(notices):
    return lambda *sources, **options: load_inputs(*sources, on_notice=notices.append, **options)


@pytest.fixture
def refusal(load):
    """The message with which these sources are refused. It must be one printable line."""

    def message(*sources, **options):
        with pytest.raises(InputError) as caught:
            load(*sources, **options)
        assert str(caught.value).isprintable()
        return str(caught.value)

    return message
