"""Ask a question about a shop's made-up orders, and check the answer against a count made here."""

import csv
import random
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

QUESTION = "Which product do our customers in Germany return most often?"
ORDERS = 100_000
COUNTRIES = ["France", "Germany", "Italy", "Poland", "Spain"]
PRODUCTS = ["backpack", "boots", "headlamp", "rain jacket", "sleeping bag", "stove", "tent"]


def make_orders() -> list[dict[str, object]]:
    rng = random.Random(0)
    rates = {(country, product): rng.uniform(0.01, 0.2) for country in COUNTRIES for product in PRODUCTS}
    orders: list[dict[str, object]] = []
    for number in range(ORDERS):
        country, product = rng.choice(COUNTRIES), rng.choice(PRODUCTS)
        status = "returned" if rng.random() < rates[country, product] else "delivered"
        day = date(2026, 1, 1) + timedelta(days=365 * number // ORDERS)
        orders.append(
            {"order": 500_000 + number, "date": day, "country": country, "product": product, "status": status}
        )
    return orders


def main() -> int:
    orders = make_orders()
    returned = Counter(row["product"] for row in orders if (row["country"], row["status"]) == ("Germany", "returned"))
    expected = str(returned.most_common(1)[0][0])
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "orders.csv")
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(orders[0]))
            writer.writeheader()
            writer.writerows(orders)
        print(f"Input: {ORDERS:,} made-up orders, {table.stat().st_size / 1e6:.1f} MB.", file=sys.stderr)
        print(f"$ rlmenv ask '{QUESTION}' orders.csv --expect '{expected}'\n", file=sys.stderr)
        command = [sys.executable, "-m", "rlmenv", "ask", QUESTION, str(table), "--expect", expected]
        return subprocess.call([*command, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
