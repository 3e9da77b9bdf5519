"""`trainctl compare`, on run folders written here by hand, and on a real one."""

import csv
import io
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from tests.reports.terminal import in_terminal
from tests.support import runs
from tests.support.commands import cli, job, refused


def make_run(folder, value, status="finished", metric="val/accuracy", mode="max", curve=None, error=None, **config):
    Path(folder).mkdir(parents=True)
    best = value and {"metric": metric, "mode": mode, "value": value, "step": 2}
    summary = {"format": 1, "status": status, "step": 2, "best": best, "metrics": {metric: value, "lr": 0.1}}
    Path(folder, "summary.json").write_text(json.dumps(summary | {"error": error}))
    config = {"seed": 0, "batch_size": 8, "output_dir": folder, "optimizer": {"lr": 0.1, "eps": 1e-8}} | config
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    with Path(folder, "metrics.csv").open("w", newline="") as file:
        points = enumerate(curve or [0.1, value], start=1)
        csv.writer(file).writerows([("step", "epoch", metric), *((step, step, each) for step, each in points)])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def curves(self):
        lines = [attributes["points"].split() for tag, attributes in self.tags if tag == "polyline"]
        return [[tuple(map(float, point.split(","))) for point in line] for line in lines]


def test_runs_are_ranked_with_only_the_keys_that_differ():
    make_run("runs/a", 0.7)
    make_run("runs/b", 0.9, optimizer={"lr": 0.01, "eps": 1e-8}, algorithm={"mixup": {"alpha": 0.2}})
    make_run("runs/c", 0.95, "stopped")
    table = [line.split() for line in cli("compare", "runs/a", "runs/b", "runs/c").out.splitlines()]
    assert table[0][:4] == ["rank", "run", "optimizer.lr", "algorithm.mixup.alpha"]
    assert table[1:] == [
        ["1", "b", "0.01", "0.2", "0.9000", "2", "0.9000", "finished"],
        ["2", "a", "0.1", "0.7000", "2", "0.7000", "finished"],
        ["c", "0.1", "0.9500", "2", "0.9500", "stopped"],
    ]
    first = json.loads(cli("compare", "--json", "runs", "runs/a").out)["runs"]
    assert [Path(each["run"]).name for each in first] == ["b", "a", "c"]
    assert (first[0]["best"], first[0]["config"]) == (0.9, {"optimizer.lr": 0.01, "algorithm.mixup.alpha": 0.2})
    rows = list(csv.DictReader(io.StringIO(cli("compare", "runs", "--csv").out)))
    assert [(row["optimizer.lr"], row["best"]) for row in rows] == [("0.01", "0.9"), ("0.1", "0.7"), ("0.1", "0.95")]


def test_a_loss_ranks_lowest_first_and_different_metrics_are_not_mixed():
    for name, value in (("a", 0.5), ("b", 0.2)):
        make_run(f"runs/{name}", value, metric="val/loss", mode="min")
    make_run("runs/c", 0.3)
    table = [line.split()[:3] for line in cli("compare", "runs").out.splitlines()]
    assert table[1:] == [["1", "c", "val/accuracy"], ["1", "b", "val/loss"], ["2", "a", "val/loss"]]


def test_a_mean_that_lacks_a_seed_says_so_and_ranks_last():
    for name, value, status, size, seed in [
        ("a", 0.6, "finished", 8, 0),
        ("b", 0.8, "finished", 8, 1),
        ("c", 0.9, "finished", 4, 0),
        ("d", None, "failed", 4, 1),
    ]:
        make_run(f"runs/{name}", value, status, batch_size=size, seed=seed)
    lines = [" ".join(line.split()) for line in cli("compare", "runs").out.splitlines()]
    assert lines[-2:] == ["8 0.7000 ± 0.1414 2", "4 0.9000 1 of 2"]


def test_many_keys_are_shown_as_rows():
    make_run("a", 0.7, model={f"key{number}": number for number in range(9)})
    make_run("b", 0.9)
    assert ["model.key8", "8"] in [line.split() for line in cli("compare", "a", "b").out.splitlines()]


def test_names_stay_text_in_the_page_the_spreadsheet_and_the_terminal():
    markup = '"><script>alert(1)</script>{style}'
    make_run("<img src=x>", 0.7, metric=f"val/{markup}", name=markup, offset=-1.5, remark="\x1b[2J\r=1")
    make_run("b", 0.9, name="=1+1", offset="-1+A1", **{"@key": " +cmd"})
    done = cli("compare", "<img src=x>", "b", "--html", "out/page.html", "--csv", "out/table.csv")
    assert "\x1b" not in done.out

    page = Page("out/page.html")
    assert not {"script", "img", "link", "a"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert {markup, f"val/{markup}", "<img src=x>"} <= set(page.texts)

    with Path("out/table.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["name"], row["offset"], row["'@key"]) for row in rows} == {
        ("'=1+1", "'-1+A1", "' +cmd"),
        (markup, "-1.5", ""),
    }


def test_no_cell_becomes_a_formula_where_a_spreadsheet_splits_at_semicolons():
    make_run("a", 0.7, name="x;=1+1;"), make_run("b", 0.9, name="\u202e＝1", remark="＝1")
    text = cli("compare", "a", "b", "--csv").out
    assert '"x;=1+1;"' in text and "'＝1" in text
    assert "\u202e" not in cli("compare", "a", "b").out


def test_curves_follow_the_logged_values_whatever_those_are():
    make_run("runs/a", 0.9, "running", curve=[0.2, 0.4, "nan", 0.8])
    make_run("runs/b", 0.5, metric="val/loss", curve=[1e-3, 1e250, "inf"])
    make_run("runs/c", 0.5, metric="val/flat", curve=[0.0] * 5000)
    make_run("runs/d", 0.1)
    Path("runs/d/metrics.csv").unlink()
    with Path("runs/a/metrics.csv").open("a") as file:
        file.write("5,5,0.")
    assert "No curves from" in cli("compare", "runs", "--html").err
    ((x1, y1), (x2, y2), (x4, y4)), flat, blown = Page("compare.html").curves()
    assert (x4 - x1) / (x2 - x1) == pytest.approx(3, abs=0.01) == (y4 - y1) / (y2 - y1) and y4 < y1
    assert len(flat) <= 400 and len(blown) == 2
    assert all(0 <= x <= 520 and 0 <= y <= 300 for x, y in flat + blown)


def test_scores_are_drawn_however_much_else_was_logged():
    make_run("a", 0.5)
    names = [*(f"grad/{number}" for number in range(30)), "val/loss", "val/accuracy"]
    Path("a/metrics.csv").write_text(f"step,{','.join(names)}\n1{',1' * len(names)}\n")
    cli("compare", "a", "--html", "page.html")
    drawn = [attributes["aria-label"] for tag, attributes in Page("page.html").tags if attributes.get("role") == "img"]
    assert drawn[:3] == ["val/accuracy", "val/loss", "grad/0"]


def test_metrics_that_a_spreadsheet_saved_again_give_the_same_curve():
    make_run("a", 0.9, curve=[0.25, 0.5])
    cli("compare", "a", "--html", "before.html")
    Path("a/metrics.csv").write_bytes(b"\xef\xbb\xbfstep; epoch;val/accuracy\r\n1;1;0,25\r\n2;2;0,5")
    cli("compare", "a", "--html", "after.html")
    assert Page("after.html").curves() == Page("before.html").curves() != []


def test_a_real_sweep_and_a_real_run_compare_without_torch():
    tiny = [*job(), "logger=[csv]"]
    cli("fit", "-m", *tiny, "optimizer.lr=0.1,0.01", "output_dir=sweep")
    cli("fit", *tiny, "optimizer.lr=0.2", "output_dir=run")
    code = "import sys; from trainctl.cli import main; status = main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "compare", "sweep", "run", "--json", "--html", "page.html"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["runs"]
    assert sorted(each["config"]["optimizer.lr"] for each in found) == [0.01, 0.1, 0.2]
    assert all(list(each["config"]) == ["optimizer.lr"] for each in found)
    assert [each["best"] for each in found] == [runs.summary(each["run"])["best"]["value"] for each in found]
    assert {"val/accuracy", "train/loss", "sweep/trial-001"} <= set(Page("page.html").texts)


def test_what_cannot_be_compared_is_named():
    make_run("a", 0.7)
    Path("empty").mkdir()
    assert "missing is not a folder" in refused("compare", "a", "missing")
    assert "empty is neither a run nor a sweep" in refused("compare", "empty")
    assert "Name the runs" in refused("compare")
    assert "its own FILE" in refused("compare", "a", "--json", "--csv")
    assert "Cannot write" in refused("compare", "a", "--html", "a/config.yaml/page.html")
    Path("a/config.yaml").write_text("{")
    assert "Its keys are left out" in cli("compare", "a").err


def sentence(*places):
    cli("compare", *places, "--html")
    return next(text for text in Page("compare.html").texts if text.startswith(("Best:", "No winner:")))


def test_the_page_names_the_winner_or_says_why_there_is_none():
    make_run("a", 0.7)
    make_run("b", 0.9, batch_size=4)
    make_run("c", 0.9, batch_size=2)
    make_run("stopped", 0.95, "stopped", batch_size=1)
    make_run("loss", 0.1, metric="val/loss", mode="min")
    assert sentence("a", "b", "stopped") == "Best: b (batch_size=4), with val/accuracy 0.9000."
    assert sentence("a", "b", "c").endswith("It ties with c.")
    assert sentence("a", "loss") == "No winner: the runs monitor different metrics."
    assert sentence("stopped") == "No winner: no run has finished with a score."


def test_with_seeds_the_winner_has_the_best_mean():
    for name, value, size, seed in [("a", 0.9, 4, 0), ("b", 0.3, 4, 1), ("c", 0.6, 8, 0), ("d", 0.8, 8, 1)]:
        make_run(f"runs/{name}", value, batch_size=size, seed=seed)
    assert sentence("runs") == (
        "Best: batch_size=8, with a mean val/accuracy of 0.7000 ± 0.1414 (2 of 2 runs finished). Its best run is d."
    )


@pytest.mark.parametrize(("sizes", "seeds"), [(8, 3), (1, 10), (12, 2), (2, 8), (24, 1)])
def test_every_run_has_its_own_pen_and_an_entry_in_the_legend(sizes, seeds):
    for size in range(sizes):
        for seed in range(seeds):
            make_run(f"runs/{size}-{seed}", 0.5 + size / 100, batch_size=size, seed=seed)
    cli("compare", "runs", "--html")
    text = Path("compare.html").read_text()
    pens = {place: pen for place, *pen in re.findall(r"\.r(\d+) { --colour: (\S+); --dashes: (.+?); }", text)}
    entries = re.findall(r'<li class="run r(\d+)">.*?<b>(\d+)-(\d+)</b> (.*?)</span>', text)
    assert len({tuple(pens[place]) for place, *_ in entries}) == sizes * seeds
    for place, size, seed, label in entries:
        assert f'<g class="run r{place}"><title>{size}-{seed}</title>' in text
        assert (f"seed={seed}" in label) == (seeds > 1)
    if (sizes, seeds) == (8, 3):  # a colour for each size, and a stroke for each seed
        assert len({(size, pens[place][0]) for place, size, _, _ in entries}) == sizes
        assert len({(seed, pens[place][1]) for place, _, seed, _ in entries}) == seeds


def test_a_failed_run_gives_its_cause():
    make_run("runs/a", 0.7)
    make_run("runs/b", None, "failed", error="ValueError: <script>\nis no layer")
    assert "b    failed  ValueError: <script> is no layer" in cli("compare", "runs", "--html").out
    assert "ValueError: <script> is no layer" in Page("compare.html").texts


@pytest.mark.parametrize("columns", [60, 80, 120])
@pytest.mark.parametrize("keys", [1, 12, 40])
def test_24_runs_fit_a_terminal_and_keep_their_scores_and_keys(columns, keys):
    for number in range(24):
        model = {f"option_{key}": "wide" if key == number // 2 else "usual" for key in range(min(keys, 12))}
        extra = {f"extra_{key}": number // 2 for key in range(12, keys)}
        make_run(f"runs/2026-01-01_10-00-{number:02}", 0.5 + number / 100, model=model | extra, seed=number % 2)
    text = in_terminal(columns, "compare", "runs")
    assert max(map(len, text.splitlines())) <= columns
    assert all(f"{0.5 + number / 100:.4f}" in text for number in range(24))
    assert all(f"model.option_{key}" in text for key in range(min(keys, 12)))
    if columns >= 80:
        assert re.search(r"^1 +2026-01-01_10-00-23 .* 0\.7300 .* finished$", text, re.MULTILINE)
