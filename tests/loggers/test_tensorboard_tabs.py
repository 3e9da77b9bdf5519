"""What TensorBoard's own server makes of our files."""

import html
import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.support import runs
from tests.support.commands import cli, job, sabotage
from trainctl.loggers import TensorBoardLogger


def served(logdir):
    """A client of the application that `tensorboard --logdir` runs, without a socket."""
    from tensorboard.backend import application
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
    from tensorboard.plugins.image.images_plugin import ImagesPlugin
    from tensorboard.plugins.text.text_plugin import TextPlugin
    from werkzeug.test import Client

    files = plugin_event_multiplexer.EventMultiplexer(size_guidance={"tensors": 0})
    files.AddRunsFromDirectory(logdir).Reload()
    context = TBContext(data_provider=data_provider.MultiplexerDataProvider(files, logdir))
    plugins = [kind(context) for kind in (HParamsPlugin, ImagesPlugin, TextPlugin)]
    return Client(application.TensorBoardWSGI(plugins, data_provider=context.data_provider))


def sessions(logdir):
    statuses = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"]
    client = served(logdir)
    # The page ticks every value that it is told a column has, and asks for the runs with one of them.
    columns = client.post("/data/plugin/hparams/experiment", data="{}").json["hparamInfos"]
    ticked = [(each["name"], each["domainDiscrete"]) for each in columns if "domainDiscrete" in each]
    filters = [{"hparam": name, "filterDiscrete": values} for name, values in ticked]
    request = json.dumps({"allowedStatuses": statuses, "sliceSize": 10, "colParams": filters})
    groups = client.post("/data/plugin/hparams/session_groups", data=request).json["sessionGroups"]
    return {
        Path(group["name"]).parent.name: (
            group["hparams"],
            {each["name"]["tag"]: each["value"] for each in group["metricValues"]},
            group["sessions"][0]["status"],
        )
        for group in groups
    }


def test_hyperparameters_status_and_best_score_across_runs_and_resumes():
    worst = ["monitor.metric=val/loss", "monitor.mode=max"]  # so that the best is not the last
    cli("fit", *job(), *worst, "optimizer.lr=0.01", "output_dir=runs/a")
    with pytest.raises(ZeroDivisionError):
        cli("fit", *job(), *worst, *sabotage("raise", 5), "grad_clip.threshold=2", "output_dir=runs/b")
    found = sessions("runs")
    assert [(found[run][0]["optimizer.lr"], found[run][2]) for run in "ab"] == [
        (0.01, "STATUS_SUCCESS"),
        (0.003, "STATUS_FAILURE"),
    ]
    scores = found["a"][1]
    assert scores["best/val/loss"] == pytest.approx(runs.summary("runs/a")["best"]["value"]) != scores["val/loss"]
    columns = served("runs").post("/data/plugin/hparams/experiment", data="{}").json["hparamInfos"]
    assert (columns[0]["name"], columns[0]["type"]) == ("optimizer.lr", "DATA_TYPE_FLOAT64")  # what differs is first
    assert "grad_clip.threshold" in {column["name"] for column in columns}

    cli("resume", "runs/b", "max_duration=3ep")
    settings, scores, status = sessions("runs")["b"]
    assert (settings["max_duration"], status) == ("3ep", "STATUS_SUCCESS")
    assert scores["best/val/loss"] == pytest.approx(runs.summary("runs/b")["best"]["value"])


@pytest.mark.parametrize("value", ["größe", 'a "b" \\c\n', ["crop", "flip"], "\udcff", float("inf"), 8])
def test_no_value_hides_a_run_from_the_hparams_tab(value):
    for run, config in (("a", {"name": value, "microbatch_size": value}), ("b", {"microbatch_size": "auto"})):
        Path("runs", run).mkdir(parents=True)
        TensorBoardLogger().start(Path("runs", run), config, 0)
    assert sessions("runs").keys() == {"a", "b"}


def test_images_and_text_stand_once_and_text_stays_text():
    text = "# no **bold** <img src=x> [a](b) &amp; größe\n\n\t```\n</pre>| a |\n|---|"
    picture = Image.effect_noise((9, 5), 60).convert("RGB")
    Path("run").mkdir()
    for checkpoint, steps in ((0, (1, 2, 3)), (2, (2, 3))):
        logger = TensorBoardLogger()
        logger.start(Path("run"), {}, checkpoint)
        for step in steps:
            logger.log_images("samples", [picture], [""], step)
            logger.log_text("samples", text, step)
            logger.log_images("pairs", [picture, Image.new("L", (3, 30))], ["cat\nnot dog", "猫"], step)
    client = served("run")
    run = {"run": "tensorboard"}

    for markdown in ("true", "false"):
        shown = client.get("/data/plugin/text/text", query_string=run | {"tag": "samples/text", "markdown": markdown})
        assert [each["step"] for each in shown.json] == [1, 2, 3]
        assert html.unescape(re.fullmatch("<pre>([^<>]*)</pre>", shown.json[0]["text"])[1]) == text
    for tag in ("pairs", "samples"):
        listed = client.get("/data/plugin/images/images", query_string=run | {"tag": tag}).json
        assert [each["step"] for each in listed] == [1, 2, 3]
    png = client.get(f"/data/plugin/images/individualImage?{listed[0]['query']}").data
    assert Image.open(io.BytesIO(png)).tobytes() == picture.tobytes()


@pytest.mark.slow
def test_the_printed_command_works_without_the_environment_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(shutil.which("sh")).parent))
    command = cli("fit", *job(), "output_dir=my run").out.splitlines()[-1].strip()
    assert shlex.split(command)[-2:] == ["--logdir", "my run"]
    assert "val/accuracy" in subprocess.check_output(f"{command} --inspect", shell=True, text=True, timeout=240)
