import csv

import pytest

LABELS = ("billing", "delivery", "refund", "login", "privacy", "damage", "praise", "spam {x}")


@pytest.fixture(scope="session")
def label_of():
    """Texts of many lengths, and their labels."""
    return {
        f"Café note {number}{' please' * (number % (3 + place))}, about topic {place}": label
        for place, label in enumerate(LABELS)
        for number in range(40)
    }


@pytest.fixture(scope="session")
def labelled_csv(tmp_path_factory, label_of):
    path = tmp_path_factory.mktemp("labelled") / "texts.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *label_of.items()])
    return path
