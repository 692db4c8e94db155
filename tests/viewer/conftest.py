import pytest

from tests.viewer.runs import record_tour


@pytest.fixture(scope="session")
def tour(tmp_path_factory):
    """The path of a trace with one of everything, and its run's result. Tests must not change the file."""
    path = tmp_path_factory.mktemp("tour") / "tour.jsonl"
    return path, record_tour(path)
