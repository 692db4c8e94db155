import pytest

from rlmenv import InputError, load_context
from rlmenv.inputs import load_inputs


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Give every test a machine of 16 GiB, since the default limits follow it. Call this to give it another size."""

    def set_memory(size):
        monkeypatch.setattr("rlmenv.memory.total_memory", lambda: size)

    set_memory(16 * 2**30)
    return set_memory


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
