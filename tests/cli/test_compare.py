import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmenv.cli.main import app

FOLDER = str(Path(__file__).parents[1] / "eval" / "version_1")


def run(*arguments):
    done = CliRunner().invoke(app, ["compare", FOLDER, FOLDER, *arguments], catch_exceptions=False)
    assert done.exit_code == 0
    return done


def test_the_json_has_the_figures_at_its_top():
    done = run("--method-a", "plain", "--method-b", "rlm", "--json")
    found = json.loads(done.stdout)
    assert found["difference"] == pytest.approx((0 - 1.1 - 0.1) / 3) and found["p_value"] > 0.05
    assert found["interval"][0] < found["difference"] < 0 < found["interval"][1]
    assert "2 episodes of B with no reward" in done.stderr


def test_the_text_begins_with_the_verdict_and_has_each_method():
    lines = run().stdout.splitlines()
    assert lines[0] == "Neither beats the other: they have the same reward on every task."
    assert "On 4 tasks" in lines[1] and "p = 1.000" in lines[1]
    assert [line.partition(":")[0] for line in (lines[3], lines[6])] == ["plain", "rlm"]
