import json
import os
import subprocess
import sys
import textwrap

import pytest

from rlmenv import LLMJudge, NumericRubric, Observation, REPLRubric, load_model
from rlmenv.rubrics import as_rubric
from rlmenv.rubrics.fingerprint import changed_parts, fingerprint

IMPORTS = """
import dataclasses, functools, re, threading, types
import numpy
from rlmenv import *
"""

# Each has `$` where an edit puts 1 or 2, and is followed by the part that must be named.
EDITS = {
    "def r(a, o): return $": "r()",
    "r = lambda a, o: sum(x > $ for x in a)": "<lambda>()",
    "async def r(a, o): return round(number=$)": "r()",
    "def r(a, o): return dict(k$=0)": "r()",
    "def r(a, o): return a in {'x', 'y', '$'}": "r()",
    "def r(a, o, k=$): return k": "r.__defaults__",
    "def r(a, o, *, k=$): return k": "r.__kwdefaults__[k]",
    "def make(k): return lambda a, o: k\nr = make($)": "<lambda>.k",
    "_EXPECTED = $\ndef r(a, o): return [_EXPECTED for _ in a]": "r._EXPECTED",
    "W = {'a': [0, {'b': $}]}\ndef r(a, o): return W": "r.W[a][1][b]",
    "W = {n: $ for n in range(99)}\ndef r(a, o): return W": "r.W",
    "W = {('a', $)}\ndef r(a, o): return W": "r.W",
    "P = re.compile('$').search\ndef r(a, o): return P(a)": "r.P.__self__.pattern",
    "W = numpy.arange(5000) * $\ndef r(a, o): return W": "r.W",
    "F = [0, numpy.log, numpy.sqrt][$]\ndef r(a, o): return F(a)": "r.F.__name__",
    "W = numpy.float32($)\ndef r(a, o): return W": "r.W",
    "W = types.SimpleNamespace(k=$)\ndef r(a, o): return W.k": "r.W.k",
    "def g(n): return $ if n else h()\ndef h(): return g(1)\ndef r(a, o): return h()": "g()",
    "@functools.cache\ndef h(): return $\ndef r(a, o): return h()": "h()",
    "m = types.ModuleType('mine')\nm.K = $\ndef r(a, o): return m.K": "r.m.K",
    "def f(k, a, o): return k\nr = functools.partial(f, $)": "rubric.fn.args",
    "def f(a, o, k): return $\nr = functools.partial(f, k=0)": "f()",
    "r = REPLRubric(outcome=CustomMetricRubric(lambda expected, answer: $))": "<lambda>()",
    "r = WeightedSum([lambda a, o: 0, lambda a, o: $], [0.5, 0.5])": "<lambda>#2()",
    "r = REPLRubric(outcome=NumericRubric($))": "rubric.outcome.tolerance",
    "r = LLMJudge('{answer}', load_model('m$', base_url='http://localhost:1'))": "rubric._client.model",
    "class R(Rubric):\n def forward(s, a, o): return s.h()\n def h(s): return $\nr = R()": "R.h()",
    "class R(Rubric):\n def forward(s, a, o): return 0\n def reset(s): s.k = $\nr = R()": "R.reset()",
    "class B(Rubric):\n K = $\nclass R(B):\n def forward(s, a, o): return s.K\nr = R()": "B.K",
    "class R(Rubric):\n def forward(s, a, o): return s._expected\nr = R()\nr._expected = $": "rubric._expected",
    "class R:\n @property\n def k(s): return $\n def __call__(s, a, o): return s.k\nr = R()": "R.k()",
    "class R:\n def f(s, a, o): return s.k\nx = R()\nx.k = $\nr = x.f": "rubric.fn.__self__.k",
    "@dataclasses.dataclass(slots=True)\nclass C: k: int\nc = C($)\ndef r(a, o): return c.k": "r.c.k",
    "from pydantic import *\nclass M(BaseModel): k: int = Field(le=$)\ndef r(a, o): return M(k=a)": "M.schema",
    "EXPECTED_ENDPOINT = '/$'\ndef r(a, o): return a == EXPECTED_ENDPOINT": "r.EXPECTED_ENDPOINT",
}

WHOLE = """
WORDS = {"alpha", "beta", "gamma", "delta"}
LOCK = threading.Lock()
API_KEY = "KEY"

def helper(answer):
    with LOCK:
        return answer in {"x", "y", "z"} or answer in WORDS or API_KEY or __file__

@dataclasses.dataclass
class Mine(Rubric):
    weight: float = 0.5

    def forward(self, action, observation):
        return self.weight * helper(action)

judge = LLMJudge("{answer}", load_model("m", base_url="http://localhost:1", api_key=API_KEY), cache=True)
r = REPLRubric(outcome=WeightedSum([Mine(), judge, functools.partial(helper)], [0.5, 0.25, 0.25]))
"""


def fingerprint_of(source):
    exec(IMPORTS + source, names := {})
    return fingerprint(as_rubric(names["r"]))


@pytest.mark.parametrize(("source", "part"), EDITS.items())
def test_an_edit_is_seen_and_named(source, part):
    def edited(value):
        return fingerprint_of(source.replace("$", value))

    assert edited("1") == edited("1")
    assert part in changed_parts(edited("1"), edited("2"))


def test_it_is_the_same_in_another_process_and_file_with_other_comments_and_keys(tmp_path):
    other = WHOLE.replace("    with LOCK:", '    """Helps."""\n\n    # A comment.\n    with LOCK:')
    other = "def unused(): pass\n" + other.replace('"KEY"', '"OTHER"').replace("localhost:1", "localhost:2")
    code = """
        import json, sys
        from rlmenv.rubrics.fingerprint import fingerprint
        from rlmenv.rubrics.loading import load_rubric
        print(json.dumps(fingerprint(load_rubric(sys.argv[1]))))
    """
    processes = []
    for seed, source in enumerate((WHOLE, other), 1):
        (path := tmp_path / f"reward_{seed}.py").write_text(IMPORTS + source)
        command = [sys.executable, "-c", textwrap.dedent(code), f"{path}:r"]
        processes.append(subprocess.Popen(command, env=os.environ | {"PYTHONHASHSEED": str(seed)}, stdout=-1))
    first, second = (json.loads(process.communicate()[0]) for process in processes)
    assert first == second and {"helper()", "helper.WORDS", "Mine.forward()"} <= first.keys()


def test_what_an_episode_leaves_in_a_built_in_rubric_does_not_count():
    rubric = REPLRubric(outcome=NumericRubric())
    before = fingerprint(rubric)
    rubric.set_expected(3)
    rubric.register_forward_hook(lambda *_: None)
    assert rubric(None, Observation(done=True, metadata={"final_answer": "3"})) == 1
    assert fingerprint(rubric) == before


def test_an_installed_rubric_is_read_but_not_the_libraries_that_it_calls():
    def installed(package, source, **names):
        exec(source, names := names | {"__name__": package, "__file__": f"/lib/site-packages/{package}.py"})
        return names["f"]

    def parts(own, library):
        helper = installed("library", f"def f(): return {library}")
        return fingerprint(as_rubric(installed("mine", f"def f(a, o): return helper() + {own}", helper=helper)))

    assert changed_parts(parts(1, 1), parts(2, 1)) == ["f()"]
    assert parts(1, 1) == parts(1, 2)


def test_circular_and_very_deep_data_is_no_obstacle():
    source = "W = []\nW.append(W)\nfor _ in range(5000): W = [W]\ndef r(a, o): return W"
    assert fingerprint_of(source) == fingerprint_of(source)


def test_it_holds_no_value():
    judge = LLMJudge("The secret is {answer}", load_model("m", base_url="http://localhost:1", api_key="secret"))
    assert "secret" not in json.dumps(fingerprint(judge))


def test_a_judges_price_and_cache_change_no_score():
    model = load_model("m", base_url="http://localhost:1")
    assert fingerprint(LLMJudge("{answer}", model)) == fingerprint(
        LLMJudge("{answer}", model, price=(1, 2), cache=True)
    )
