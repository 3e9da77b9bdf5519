"""The callback in real runs, with a stand-in for the server process that sends requests after every step."""

import json
import socket
from pathlib import Path

import pytest
from PIL import Image

import trainctl
from tests.inference.samples import photo, photos, predicted, reviews, table
from tests.serving import jobs
from tests.serving.jobs import COMMON, SCRIPTED, SERVE
from tests.serving.page_toys import Net, ScriptedServe
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from tests.support.graphs import record_graphs
from tests.support.processes import spawn
from tests.vilt import vilt_support
from trainctl.serving.model_side.callback import TimeBudget

ON_RANKS = [
    pytest.param(["devices=2", f"strategy={name}"], id=name, marks=pytest.mark.slow) for name in ("ddp", "fsdp")
]


def fit_with_requests(overrides, *requests, run=cli, folder="served"):
    Path("requests.json").write_text(json.dumps(requests))
    result = run("fit", *overrides, *SCRIPTED, f"output_dir={folder}")
    return json.loads(Path("responses.json").read_text()) | {"err": result.err}


def last(run="served"):
    return str(Path(run, runs.summary(run)["last_checkpoint"]))


@pytest.mark.parametrize("ranks", [pytest.param([], id="one"), *ON_RANKS])
def test_requests_and_failures_leave_the_run_as_it_would_be(ranks):
    overrides, run = [*jobs.images(), *ranks], spawn if ranks else cli
    if "strategy=fsdp" in ranks:
        overrides.append("distributed.wrap=[Fussy,BatchNorm2d]")
    Image.new("RGB", (16, 16), "white").save("flat.png")
    recorded = fit_with_requests(overrides, {"image": photo("red.png", "red")}, {"image": "flat.png"}, run=run)
    run("fit", *overrides, "output_dir=alone")
    runs.assert_same_ending("served", "alone")

    rows, failures = recorded["responses"][::2], recorded["responses"][1::2]
    assert {row["step"] for row in rows} == set(range(1, runs.summary("served")["step"] + 1))
    assert rows[0]["value"] != rows[-1]["value"]
    (expected,) = predicted(last(), "red.png", "--top-k", "3")
    assert rows[-1]["value"]["prediction"] == expected["prediction"]
    assert rows[-1]["value"]["confidence_3"] == pytest.approx(float(expected["confidence_3"]), abs=1e-4)
    assert {failure["error"] for failure in failures} == {"The model failed on this input."}
    assert recorded["err"].count("failed on a request from the page. ZeroDivisionError: /secret/path") == 3


@pytest.mark.parametrize(
    ("make", "ranks"),
    [
        (jobs.characters, []),
        pytest.param(jobs.gpt, [], marks=pytest.mark.slow),
        pytest.param(jobs.characters, ["devices=2", "strategy=fsdp"], marks=pytest.mark.slow),
    ],
    ids=["lstm", "gpt", "lstm fsdp"],
)
def test_responses_take_turns_and_are_those_of_predict(make, ranks):
    overrides, run = [*make(), *ranks], spawn if ranks else cli
    how = {"max_new_tokens": 5, "temperature": 1.0}
    recorded = fit_with_requests(
        overrides, {"text": "the c", "seed": 1, **how}, {"text": "a", "seed": 2, **how}, run=run
    )
    run("fit", *overrides, "output_dir=alone")
    runs.assert_same_ending("served", "alone")

    final = recorded["responses"][-12:]
    assert [response["request_id"] - final[0]["request_id"] for response in final] == [0, 1] * 6
    trained = trainctl.load(last())
    for place, prompt in enumerate(("the c", "a")):
        *tokens, end = (response["value"] for response in final[place::2])
        trained.task.generation = type(trained.task.generation)(seed=place + 1, **how)
        assert end is None
        assert trained.task.codec.decode(tokens) == trained.predict(prompt)[0]["prediction"]


@pytest.mark.slow
def test_vilt_predicts_from_either_half_as_predict_does(project):
    pytest.importorskip("transformers", reason="needs the finetune extra")
    vilt_support.save_hub(project / "hub")
    overrides = ["+recipe=vilt_food101", f"data.root={vilt_support.food()}", *vilt_support.tiny(project / "hub")]
    image = photo("red.png", "red", size=(90, 40))
    requests = [{"image": image, "text": "red pie"}, {"image": image}, {"text": "green soup"}]
    responses = fit_with_requests([*overrides, "max_duration=1ba"], *requests)["responses"]
    for response, row in zip(responses[:3], trainctl.load(last()).predict(requests, batch_size=1), strict=True):
        assert response["value"]["prediction"] == row["prediction"]
        assert response["value"]["confidence"] == pytest.approx(row["confidence"], abs=1e-5)


def test_validation_runs_requests_but_the_test_split_does_not():
    table("all.csv", [("text", "label"), *reviews(16)])
    data = ["data=text_table", *(f"data.{split}=all.csv" for split in ("train", "val", "test")), "model=small_text"]
    recorded = fit_with_requests([*data, *COMMON, "max_duration=1ba", "eval_batch_size=4"], {"text": "great"})
    assert len(recorded["responses"]) == 1 + 4
    assert [status["phase"] for status in recorded["statuses"]][-2:] == ["evaluating", "finished"]


@pytest.mark.slow
def test_a_compiled_model_is_not_compiled_again_for_requests(monkeypatch):
    graphs = record_graphs(monkeypatch)
    overrides = [*jobs.images(), "model._target_=toys.convnet", "max_duration=1ba", "compile=true"]
    counts = []
    for folder, requests in (("none", []), ("some", [{"image": photo("red.png", "red")}])):
        graphs.clear()
        responses = fit_with_requests(overrides, *requests, folder=folder)["responses"]
        counts.append(len(graphs))
    assert responses[0]["value"]
    assert counts[0] == counts[1] > 0


def test_the_curve_of_a_resumed_run_starts_at_its_first_step():
    Path("requests.json").write_text("[]")
    cli("fit", *jobs.images(), *SCRIPTED, *sabotage("SIGTERM", 3), "output_dir=run", status=143)
    assert json.loads(Path("responses.json").read_text())["statuses"][-1]["phase"] == "stopped"
    cli("resume", "run")
    status = json.loads(Path("responses.json").read_text())["statuses"][-1]
    assert (status["phase"], status["step"]) == ("finished", runs.summary("run")["step"])
    for name in ("train/loss", "val/loss"):
        assert dict(status["curves"][name]) == pytest.approx(runs.column("run", name), rel=1e-4)


@pytest.mark.parametrize(("step", "forward"), [(0.01, 0.002), (0.01, 3.0), (30.0, 0.05)])
def test_endless_requests_get_their_fraction_of_the_time(step, forward):
    now = 0.0
    served = 0.0
    budget = TimeBudget(0.2, 0.0)
    while now < 2000:
        now += step
        deadline = now + budget.refill(now)
        while now < deadline:
            now += forward
            served += forward
        budget.charge(now)
    assert served / now == pytest.approx(0.2, abs=0.005)


def test_idle_time_does_not_add_up_to_a_long_pause():
    budget = TimeBudget(0.2, 0.0)
    assert max(budget.refill(now / 10) for now in range(36_000)) == 0.25


def test_jobs_without_a_page_are_refused_before_the_first_step():
    gan = ["+recipe=gan_fashion_mnist", "data=fashion_sample", "accelerator=cpu", "model.width=4"]
    cases = {
        "torch_dataset does not": job(),
        "The task GAN predicts nothing": gan,
        "NeedsLabels cannot answer": [*jobs.images(), "task._target_=page_toys.NeedsLabels"],
    }
    for number, (message, overrides) in enumerate(cases.items()):
        assert message in refused("fit", *overrides, *SERVE, f"output_dir=run{number}")
        assert not runs.checkpoints(f"run{number}")


def test_a_run_goes_on_where_no_port_is_free(monkeypatch):
    monkeypatch.setattr("trainctl.serving.model_side.server_process._PORTS_TO_TRY", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        err = cli("fit", *jobs.images(), *SERVE, f"callback.serve.port={port}", "output_dir=run").err
        assert "taken. Training goes on without the page." in err
        assert runs.summary("run")["status"] == "finished"
        assert f"Port {port} is taken. Choose another" in refused("serve", "run", "--port", port)


def test_a_script_serves_as_the_command_does():
    photos("photos", 8)
    Path("requests.json").write_text(json.dumps([{"image": photo("red.png", "red")}]))
    data = trainctl.data.ImageFolder(root="photos", image_size=16, val_fraction=0.25)
    trainctl.Trainer(
        Net(3), data, callbacks=[ScriptedServe()], max_duration="3ba", batch_size=8, output_dir="served"
    ).fit()
    responses = json.loads(Path("responses.json").read_text())["responses"]
    assert {response["step"] for response in responses} == {1, 2, 3}
    assert responses[-1]["value"]["prediction"] == predicted(last(), "red.png", "--trust")[0]["prediction"]
