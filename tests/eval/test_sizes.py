import itertools
import json
import random

import pytest

from rlmenv.eval import evaluate, formatting
from rlmenv.eval.sizes import MOST_GROUPS, group_sizes
from tests.eval.support import number_of, sized_tasks

TEN = [9_700, 9_900, 10_000, 10_100, 10_400, 192_000, 195_000, 200_000, 203_000, 210_000]
SIXTEEN = [size + 100 * number for size in (20_000, 50_000) for number in range(8)]
QUICK = {"methods": "plain", "traces": False, "retries": 0}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (TEN, [(9_700, 10_400), (192_000, 210_000)]),
        (SIXTEEN, [(20_000, 20_700), (50_000, 50_700)]),
        ([], []),
        ([5_000] * 40, [(5_000, 5_000)]),
        ([0, 0, 1, 900], [(0, 0), (1, 1), (900, 900)]),
        ([7_000, 9_700, 10_000, 11_000], [(7_000, 7_000), (9_700, 11_000)]),  # An outlier does not split a cluster.
        ([4**power for power in range(8)], [(1, 4), (16, 64), (256, 1024), (4096, 16384)]),
        ([4**power for power in range(8)] * 8, [(4**power, 4**power) for power in range(8)]),
    ],
)
def test_close_sizes_share_a_group(sizes, expected):
    assert group_sizes(sizes) == expected


@pytest.mark.parametrize("seed", range(40))
def test_any_sizes_are_split_into_a_few_real_ranges(seed):
    draw = random.Random(seed)
    count, decades = draw.choice([1, 3, 10, 30, 300, 3000]), draw.uniform(0.1, 8)
    sizes = [int(10 ** draw.uniform(0, decades)) for _ in range(count)] + [0] * draw.randrange(3)
    groups = group_sizes(sizes, nominal=(nominal := draw.random() < 0.3))
    assert 1 <= len(groups) <= MOST_GROUPS and {*itertools.chain(*groups)} <= {*sizes}
    assert all(sum(low <= size <= high for low, high in groups) == 1 for size in sizes)
    assert all(left[1] < right[0] for left, right in itertools.pairwise(groups))
    assert ((0, 0) in groups) is (0 in sizes)
    assert group_sizes(draw.sample(sizes, len(sizes)), nominal=nominal) == groups
    if not nominal:
        assert all(right[1] >= 1.5 * left[0] for left, right in itertools.pairwise(groups))


@pytest.mark.parametrize("seed", range(40))
def test_clusters_are_neither_split_nor_merged(seed):
    draw = random.Random(seed)
    centres = itertools.accumulate(range(draw.randrange(8)), lambda size, _: size * draw.uniform(2, 9), initial=500)
    clusters = [[int(size * draw.uniform(0.85, 1.15)) for _ in range(draw.randint(8, 20))] for size in centres]
    assert group_sizes([*itertools.chain(*clusters)]) == [(min(cluster), max(cluster)) for cluster in clusters]


@pytest.mark.parametrize(("count", "groups"), [(10, 4), (36, 6), (10_000, 12)])
def test_sizes_spread_over_decades_fill_their_groups_about_evenly(count, groups):
    sizes = [int(10 ** (2 + 5 * number / count)) for number in range(count)]
    members = [sum(low <= size <= high for size in sizes) for low, high in group_sizes(sizes)]
    assert len(members) == groups and max(members) <= 3 * min(members)


@pytest.mark.parametrize(
    ("sizes", "label"),
    [((9_710, 10_300), "9.71 to 10.3 KB"), ((630, 1_230), "630 B to 1.23 KB"), ((10_000, 10_004), "10 KB")],
)
def test_a_label_is_the_range(sizes, label):
    assert formatting.size_range(sizes) == label


@pytest.mark.parametrize(("sizes", "keys"), [(TEN, TEN), (SIXTEEN, [30_000])])
def test_the_summary_groups_sizes_and_keeps_the_released_keys(out, sizes, keys):
    half = len(sizes) // 2
    summary = evaluate(sized_tasks(sizes), lambda messages: str(int(number_of(messages) < half)), out=out, **QUICK)
    expected = [((sizes[0], sizes[half - 1]), half, 1), ((sizes[half], sizes[-1]), half, 0)]
    assert [(g.size_range, g.tasks, g.by_method["plain"].mean_reward) for g in summary.size_groups] == expected
    assert list(summary.by_size["plain"]) == keys
    stored = json.loads((out / "summary.json").read_text())
    assert stored["size_groups"][1]["size_range"] == [sizes[half], sizes[-1]]
    assert stored["by_size"]["plain"][str(keys[-1])]["size_range"][1] == sizes[-1]


def test_the_sizes_asked_of_a_family_stay_apart():
    summary = evaluate("needle?size=1000,1100,1200&count=3", lambda messages: "0", **QUICK)
    assert [group.size_range for group in summary.size_groups] == [(1000, 1000), (1100, 1100), (1200, 1200)]


def test_an_empty_context_has_a_group_and_one_that_cannot_be_read_has_none(out):
    summary = evaluate(sized_tasks([0, None, 900]), lambda messages: "1", out=out, **QUICK)
    assert [(g.size_range, g.by_method["plain"].episodes) for g in summary.size_groups] == [
        ((0, 0), 1),
        ((900, 900), 1),
    ]
    assert summary.errors == 1 and "<td>unknown</td>" in (out / "report.html").read_text().split('id="error"')[1]
