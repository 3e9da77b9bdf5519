"""Reading swept arguments, against Hydra's own sweeper where it can read them."""

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import refused
from trainctl.config import overrides
from trainctl.config.layers import Library
from trainctl.sweeps.axes import grid, read_axis, spelled


def expand(*arguments, paired=False):
    library = Library()
    axes = [read_axis(argument, library) for argument in arguments]
    return [[overrides.parse(f"{key}={raw}").value for key, raw in point.items()] for point in grid(axes, paired)]


@pytest.mark.parametrize(
    "arguments",
    [
        ["a=1,2,3", "b=x,y"],
        ["a=range(3)", "b=range(2,10,3)", "c=range(0,1,0.25)"],
        ["a=range(3,0,-1)", "b=sort(range(0,1,0.5),reverse=true)"],
        ["a=choice(0.1,1e-3)", "b=null,true,'a,b',\"it's\""],
        ["+algorithm=[],[ema],[a,b]", "b={x:1,y:[1,2]},{x:2}"],
        ["optimizer=glob(*,exclude=sgd)", "b=sort(3,1,2)", "c=int(1.5,2.5)"],
        [r"a=x\,y,z", "b=${oc.env:A,1},2"],
    ],
)
def test_a_grid_is_the_one_that_hydra_makes(arguments):
    parser = OverridesParser.create(Library().hydra.config_loader)
    (theirs,) = BasicSweeper.split_arguments(parser.parse_overrides(arguments), None)
    assert expand(*arguments) == [[each.value() for each in parser.parse_overrides(job)] for job in theirs]


@pytest.mark.parametrize("form", ["{}", "choice({})"])
def test_paths_that_hydra_cannot_read_can_be_swept(form):
    paths = ["~/my photos", "/data/lr=0.1", "数据/猫", "/data/john's", "/data/set (2)"]
    assert expand("data.root=" + form.format(",".join(paths))) == [[path] for path in paths]


def test_one_value_is_no_sweep(project):
    (project / "a,b").mkdir()
    for argument in (f"data.root={project}/a,b", "a=[1,2]", "a='1,2'", "a=数据", "~a", "a=", "a=int(2.5)"):
        assert read_axis(argument, Library()) is None, argument


def test_a_range_of_fractions_is_exact_and_a_name_keeps_its_spelling():
    assert expand("a=range(0.1,0.4,0.1)") == [[0.1], [0.2], [0.3]]
    assert expand("name=1.10,1.20") == [["1.10"], ["1.20"]]


def test_values_can_be_paired():
    assert expand("a=1,2", "b=3,4", paired=True) == [[1, 3], [2, 4]]
    assert expand("a=1,2", "s=0,9", "b=3,4", paired=["a", "b"]) == [[1, 0, 3], [1, 9, 3], [2, 0, 4], [2, 9, 4]]


@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text("ab1.e-,'\"\\ [猫=~"), st.lists, max_leaves=4))
def test_a_spelled_value_reads_back(value):
    assert overrides.parse(f"key={spelled(value)}").value == value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["seed=range(1000000000000)"], "1,000,000,000,000 trials, and a sweep may have 1,000"),
        (["seed=range(100)", "batch_size=range(1,101)"], "10,000 trials"),
        (["optimizer.lr=range(0,1,1e-30)"], "a sweep may have 1,000"),
        (["optimizer.lr=interval(0,1)"], "trainctl tune"),
        (["seed=range(3,1)"], "is empty"),
        (["seed=range(1,3,0)"], "is empty"),
        (["seed=range(1,"], "Cannot read"),
        (["seed=0,"], "no space after a comma"),
        (["model=glob(nothing*)"], "matches nothing"),
        (["seed=glob(*)"], "is not a group"),
        (["seed=0,1", "seed=2"], "would undo the sweep"),
        (["output_dir=a,b"], "takes one value"),
        (["seed=0,1", "output_dir=run${seed}"], "differs between the trials"),
        (["seed=0,1", "batch_size=1,2,3", "sweep.paired=true"], "seed has 2, batch_size has 3"),
        (["seed=0,1", "sweep.paired=[sed]"], "Did you mean 'seed'"),
        (["seed=0,1", "sweep.paralel=2"], "Did you mean 'sweep.parallel'"),
        (["seed=0,1", "hydra.sweep.dir=x"], "Did you mean 'output_dir'"),
        (["seed=0,1", "hydra.sweeper=optuna"], "Unknown key 'hydra.sweeper'"),
        (["seed=shuffle(range(3))"], "trainctl tune"),
        (["seed=0,1", "hydra/sweeper=optuna"], "trainctl tune"),
        (["seed=0,1", "hydra.launcher.n_jobs=2"], "needs a launcher"),
        (["seed=0,1", "hydra/launcher=jobib"], "Did you mean 'joblib'"),
        (["seed=0,1", "hydra/launcher=slurm", "hydra.launcher.partiton=a"], "'hydra.launcher.partition'"),
        (["seed=0,1", "hydra/launcher=slurm", "hydra.launcher.timeout_min=long"], "timeout_min"),
        (["seed=0,1", "hydra/launcher=joblib", "sweep.parallel=2"], "not both"),
        (["optimizer.lr=0.1,fast"], "the trial with optimizer.lr=fast"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(arguments, words, project):
    assert words in refused("fit", "-m", *arguments)
    assert {path.name for path in project.iterdir()} == {"toys.py"}
