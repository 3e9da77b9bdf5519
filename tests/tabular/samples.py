"""A small table as a company might keep it, and a short job on it."""

from datetime import date, timedelta

import numpy as np

from tests.inference.samples import QUIET, table
from tests.support.commands import cli
from trainctl.data import Table

JOB = ["+recipe=table", "data.train=customers.csv", "data.label_column=left"]
SHORT = ["max_duration=40ba", "eval_interval=20ba", "batch_size=32", "accelerator=cpu", *QUIET]


def customer_rows(count=200, seed=0):
    """The young leave the basic plan and the old the others, so no one column tells."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        age, plan = int(rng.integers(18, 80)), ["basic", "plus", "premium"][number % 3]
        rows.append(
            {
                "customer_id": f"C{seed}{number:04}",
                "age": str(age),
                "plan": plan,
                "joined": str(date(2021, 1, 1) + timedelta(int(rng.integers(1000)))),
                "spend": f"{10 * age + (900 if plan == 'premium' else 100) + rng.normal(0, 5):.2f}",
                "left": "yes" if (age < 45) == (plan == "basic") else "no",
            }
        )
    return rows


def write(path, rows, **options):
    return table(path, [list(rows[0]), *(row.values() for row in rows)], **options)


def customers(path="customers.csv", count=200, seed=0):
    rows = customer_rows(count, seed)
    write(path, rows)
    return rows


def fit_table(*overrides):
    return cli("fit", *JOB, *SHORT, "output_dir=run", *overrides)


def loaded(train="customers.csv", **keys):
    """The data module, set up."""
    data = Table(**{"train": train, "label_column": "left"} | keys)
    data.setup(0)
    return data


def kinds(data):
    return {feature["name"]: feature["kind"] for feature in data.info.preprocessing["features"]}
