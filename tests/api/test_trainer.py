"""`trainctl.Trainer` against the command line and against plain PyTorch."""

import copy
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import DataLoader

import trainctl
from tests.api.support import SGD, Crash, mlp, trainer
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from trainctl.algorithms import EMA, BlurPool, CutMix, MixUp, SqueezeExcite
from trainctl.api.object_config import object_node
from trainctl.api.options import Options, defaults
from trainctl.api.parts import named
from trainctl.config import targets
from trainctl.config.groups import bundled
from trainctl.data import FashionSample
from trainctl.data.image.batch_transforms import Augment
from trainctl.models import SmallCNN
from trainctl.optim import ConstantSchedule
from trainctl.tasks import LanguageModeling
from trainctl.tasks.language_modeling.generation import Generation


def test_the_defaults_give_the_command_lines_run():
    cli("fit", *job(), "+model.dropout=0.2", "output_dir=cli")
    settings = {"batch_size": 16, "max_duration": "2ep", "log_interval": "1ba", "accelerator": "cpu"}
    summary = trainctl.Trainer(mlp(dropout=0.2), toys.points(), toys.points(21, 1), output_dir="api", **settings).fit()
    runs.assert_same_ending("cli", "api")
    assert summary == runs.summary("api")
    assert {path.name for path in Path("api").iterdir()} == {path.name for path in Path("cli").iterdir()}


def test_a_data_module_with_algorithms_gives_the_command_lines_run():
    short = [
        "max_duration=3ba",
        "debug.limit_val_batches=1",
        "accelerator=cpu",
        "algorithm.squeeze_excite.min_channels=8",
    ]
    cli("fit", "+algorithm=[mixup,cutmix,squeeze_excite]", "data.augment.flip=true", *short, "output_dir=cli")
    torch.manual_seed(0)
    trainctl.Trainer(
        SmallCNN(num_classes=10, in_channels=1),
        FashionSample(augment=Augment(flip=True)),
        algorithms=[SqueezeExcite(min_channels=8), CutMix(), MixUp()],
        max_duration="3ba",
        debug={"limit_val_batches": 1},
        accelerator="cpu",
        output_dir="api",
    ).fit()
    runs.assert_same_ending("cli", "api")
    assert cli("eval", "api", "--json").out == cli("eval", "cli", "--json").out


def test_a_ready_optimizer_and_another_loss_equal_a_hand_written_loop():
    inputs = np.random.default_rng(0).normal(size=(40, 6))
    targets, net, twin = inputs[:, :1] * 2, mlp(outputs=1), mlp(outputs=1)

    def optimizer_of(model):
        return torch.optim.SGD(
            [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[4].parameters()}], 0.1, 0.9
        )

    optimizer, plain = optimizer_of(net), optimizer_of(twin)
    made = trainer(net, (inputs, targets), None, loss=nn.MSELoss(), optimizer=optimizer, loader={"shuffle": False})
    made.fit(max_duration="1ep")
    made.fit(max_duration="2ep")
    x, y = torch.tensor(inputs).float(), torch.tensor(targets).float()
    for rows in torch.arange(40).split(16) * 2:
        plain.zero_grad()
        F.mse_loss(twin(x[rows]), y[rows]).backward()
        plain.step()
    runs.assert_close(dict(net.state_dict()), dict(twin.state_dict()), 1e-6)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert made.evaluate((inputs, targets)) == pytest.approx({"val/loss": F.mse_loss(twin(x), y).item()}, abs=1e-6)
    for predictor in (made, trainctl.load("run")):
        runs.assert_close(torch.tensor([row["prediction"] for row in predictor.predict(x)]), twin(x).detach(), 1e-6)


def test_evaluate_and_predict_use_the_model_as_it_stands():
    made = trainer(test_data={"far": toys.points(9, 2)}, classes=["a", "b", "c"], metrics=["f1"])
    before = made.evaluate()
    assert not Path("run").exists()
    summary = made.fit()
    assert before != made.evaluate() == {key: summary["metrics"][key] for key in ("val/loss", "val/accuracy", "val/f1")}
    inputs, labels = toys.points(9, 2).tensors
    chances = made.model(inputs).softmax(1)
    accuracy = (chances.argmax(1) == labels).float().mean().item()
    assert made.evaluate("test")["test_far/accuracy"] == pytest.approx(accuracy)
    assert made.evaluate(DataLoader(toys.points(9, 2), 4))["val/accuracy"] == pytest.approx(accuracy)
    forms = (inputs, inputs.double().numpy(), list(inputs), toys.points(9, 2), DataLoader(inputs, 4), "test")
    for given in forms:
        rows = made.predict(given, top_k=2)
        assert [row["prediction"] for row in rows] == ["abc"[index] for index in chances.argmax(1)]
        assert [row["confidence_2"] for row in rows] == pytest.approx(chances.sort().values[:, 1].tolist(), abs=1e-6)
    assert made.predict(inputs[:0]) == []


class Logging(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])

    def loss(self, outputs, batch):
        self.log("label", batch[1].sum(), len(outputs))
        return trainctl.Loss(F.cross_entropy(outputs, batch[1], reduction="sum"), len(outputs))


def test_a_task_logs_its_own_values():
    made = trainer(Logging(mlp()), loader={"shuffle": False}, log_interval="2ba", microbatch_size=5, max_duration="1ep")
    made.fit()
    labels = toys.points().tensors[1].numpy()
    assert runs.column("run", "train/label") == pytest.approx({2: labels[:32].mean(), 3: labels[32:].mean()})
    assert runs.column("run", "val/label") == pytest.approx({3: toys.points(21, 1).tensors[1].numpy().mean()})
    assert len(made.predict(torch.zeros(2, 6))[1]["prediction"]) == 3


def convolutional():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 3))


def operated(model, folder, **arguments):
    algorithms = [BlurPool(), SqueezeExcite(min_channels=8), EMA("2ba"), MixUp()]
    return trainer(model, toys.pictures(), toys.pictures(9, 1), algorithms=algorithms, output_dir=folder, **arguments)


def test_a_run_goes_on_exactly_in_the_same_trainer_and_in_new_ones():
    operated(whole := convolutional(), "whole", max_duration="4ep").fit()
    made = operated(model := convolutional(), "parts", callbacks=[crash := Crash(2)], checkpoint={"interval": "1ba"})
    made.evaluate()
    with pytest.raises(ZeroDivisionError):
        made.fit()
    crash.step = None
    made.fit(max_duration="1ep")
    made.predict("val")
    made.fit(max_duration="2ep")
    operated(model, "parts", max_duration="3ep").fit()  # as when a notebook's cell is run again
    operated(convolutional(), "parts", max_duration="4ep").fit()
    runs.assert_same_ending("whole", "parts")

    operated(late := convolutional(), "parts", max_duration="4ep").fit()  # finished, so it only gets the weights
    for each in (whole, late):
        runs.assert_close(dict(each.state_dict()), runs.tensors("whole"))
    runs.assert_close(dict(trainctl.load("parts").model.state_dict()), runs.tensors("whole", which="best"))


class Deepen(trainctl.Algorithm):
    def __init__(self, layers):
        self.layers = layers

    def modify_model(self, model):
        model.extend(nn.Linear(3, 3) for _ in range(self.layers))


def test_surgery_is_done_once_however_often_the_model_is_used():
    made = trainer(algorithms=[Deepen(1)])
    made.evaluate(), made.fit(), made.fit(max_duration="3ep"), made.predict("val")
    assert len(made.model) == len(mlp()) + 1
    with pytest.raises(trainctl.InputError, match="'deepen' has already changed this model, with other arguments"):
        trainer(made.model, algorithms=[Deepen(2)], output_dir="other").fit()


def test_changes_are_shown_or_refused(capsys):
    trainer(algorithms=[MixUp(alpha=0.2)]).fit()
    longer = {"max_duration": "3ep", "algorithms": [MixUp(alpha=0.2)]}
    for arguments, message in [
        ({"algorithms": [MixUp(alpha=0.5)]}, "would do nothing:\n  algorithm.mixup.alpha: 0.2 -> 0.5"),
        ({**longer, "seed": 1}, "seed: 0 -> 1"),
        ({**longer, "model": mlp(dropout=0.3)}, "the saved weights are the old model's"),
        ({**longer, "optimizer": torch.optim.Adam}, "the old optimizer's"),
        ({**longer, "optimizer": torch.optim.Adam((net := mlp()).parameters()), "model": net}, "the old optimizer's"),
        ({**longer, "train_data": toys.points(seed=7)}, "the training split has other samples"),
    ]:
        with pytest.raises(trainctl.InputError, match=message):
            trainer(**arguments).fit()
    trainer(**longer, optimizer=partial(SGD, lr=0.01)).fit()
    assert "changed optimizer.lr: 0.1 -> 0.01" in capsys.readouterr().err
    assert runs.column("run", "lr")[9] == 0.01


def test_weights_changed_between_fits_are_not_thrown_away():
    (made := trainer(output_dir=None)).fit()
    assert made.output_dir.parent == Path("runs/sequential").absolute()
    made.model[0].weight.data.zero_()
    changed = copy.deepcopy(made.model)
    with pytest.raises(trainctl.InputError, match="weights have changed since the last fit"):
        made.fit(max_duration="5ep")
    made.fit(output_dir="pruned")
    trainer(changed, output_dir="reference").fit()
    runs.assert_same_ending("pruned", "reference")


def test_a_saved_checkpoint_can_be_opened_and_trained_on():
    made = trainer()
    made.save_checkpoint("saved")
    runs.assert_close(dict(trainctl.load("saved").model.state_dict()), dict(mlp().state_dict()))
    with pytest.raises(trainctl.InputError, match="holds no training state"):
        trainer(output_dir="branch").fit(resume_from="saved")
    made.fit(max_duration="1ep")
    assert made.save_checkpoint("saved") == Path("saved").resolve()
    trainer(output_dir="branch").fit(resume_from="saved")
    made.fit(max_duration="2ep")
    runs.assert_close(runs.tensors("branch"), runs.tensors("run"))

    made.model[0].bias.data.fill_(7)
    assert trainctl.load(made.save_checkpoint("saved")).model[0].bias.tolist() == [7] * 8
    Path("saved/notes.txt").write_text("mine")
    with pytest.raises(trainctl.InputError, match="is more than a checkpoint"):
        made.save_checkpoint("saved")
    assert Path("saved/notes.txt").exists() and not list(Path().glob(".*"))


def test_fine_tuning_keys_apply_and_leave_the_model_trainable():
    trainer(output_dir="first").fit()
    slow = {"head": {"match": "4", "lr": 0.01, "scheduler": ConstantSchedule("2ba")}}
    made = trainer(load_weights="first", freeze="0", param_groups=slow)
    assert made.evaluate()["val/loss"] == runs.column("first", "val/loss")[runs.summary("first")["best"]["step"]]
    made.fit(max_duration="1ep")
    made.fit(max_duration="2ep")
    assert torch.equal(made.model[0].weight, runs.tensors("first", which="best")["0.weight"])
    assert list(runs.column("run", "lr").values())[:3] == [0, 0.005, 0.01]
    assert all(parameter.requires_grad for parameter in made.model.parameters())


def test_a_second_stage_starts_from_the_first_and_not_from_load_weights():
    trainer(output_dir="base").fit()
    for _ in range(2):  # the second time as when the script is run again
        made = trainer(load_weights="base", freeze="0", output_dir="first")
        made.fit()
        made.fit(output_dir="second", freeze=None)
    by_hand = mlp()
    by_hand.load_state_dict(runs.tensors("first"))
    trainer(by_hand, output_dir="by_hand").fit()
    runs.assert_close(runs.tensors("second"), runs.tensors("by_hand"))


def test_every_metric_is_reported_however_it_is_given():
    from torchmetrics import MetricCollection
    from torchmetrics.classification import MulticlassAccuracy as Accuracy

    pair = [Accuracy(3, top_k=1, average="micro"), Accuracy(3, top_k=3, average="micro")]
    scores = trainer(metrics=pair).evaluate()
    assert (scores["val/multiclass_accuracy"], scores["val/multiclass_accuracy_2"]) == pytest.approx(
        (scores["val/accuracy"], 1)
    )
    assert trainer(metrics=pair[1]).evaluate()["val/multiclass_accuracy"] == 1
    assert trainer(metrics=MetricCollection({"top3": pair[1]})).evaluate()["val/top3"] == 1
    assert "val/accuracy" in trainer(loss=partial(F.cross_entropy, label_smoothing=0.1)).evaluate()


@pytest.mark.parametrize("loss", [nn.MSELoss(), F.mse_loss])
def test_one_output_is_compared_with_its_own_label_only(loss):
    inputs, model = toys.points().tensors[0], mlp(outputs=1)
    labels = inputs.sum(1)
    scores = trainer(model, (inputs, labels), (inputs, labels), loss=loss).evaluate()
    assert scores["val/loss"] == pytest.approx((model(inputs)[:, 0] - labels).square().mean().item())


def test_predict_gives_the_answer_that_the_command_would():
    tokens, model = toys.sequences(length=4), nn.Embedding(5, 5)
    model.weight.data = torch.eye(5).roll(1, 1)
    task = LanguageModeling(model, generation=Generation(max_new_tokens=3, temperature=0))
    rows = trainer(task, tokens, tokens).predict(torch.tensor([[0, 1], [2, 3]]))
    assert rows == [{"prediction": [2, 3, 4]}, {"prediction": [4, 0, 1]}]


class Scaled(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.linear, self.times = nn.Linear(6, 3), factor

    def forward(self, inputs):
        return self.linear(inputs) * self.times


def test_a_model_is_rebuilt_only_if_that_gives_the_same_model():
    trainer(Scaled(), output_dir="usual").fit()
    assert yaml.safe_load(Path("usual/config.yaml").read_text())["model"]["_target_"].endswith(".Scaled")
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    (made := trainer(Scaled(5.0), eval_data=None, loss=weighted)).fit()
    with pytest.raises(trainctl.InputError, match=r"load\(RUN, model="):
        trainctl.load("run")
    inputs = toys.points().tensors[0]
    assert trainctl.load("run", model=Scaled(5.0)).predict(inputs) == made.predict(inputs)
    assert "Python" in refused("resume", "run") and "Python" in refused("eval", "run")


def test_the_commands_open_a_run_from_python():
    (made := trainer(eval_data=None)).fit()
    scores = json.loads(cli("eval", "run", *job(model=None)[:6], "--json").out)
    assert scores["val/loss"] == pytest.approx(made.evaluate(toys.points(21, 1))["val/loss"])
    cli("export", "run", "--format", "torchscript", "--output", "model.pt")
    assert Path("model.pt").stat().st_size


def test_a_loggers_attributes_stay_out_of_the_run():
    class Remote(trainctl.Logger):
        def __init__(self, api_key):
            self.api_key, self.steps = api_key, []

        def log(self, metrics, step):
            self.steps.append(step)

    trainer(loggers=[logger := Remote("hunter2")]).fit()
    assert logger.steps == [1, 2, 3, 4, 5, 6] and "hunter2" not in Path("run/config.yaml").read_text()


@pytest.mark.parametrize("group", ["algorithm", "scheduler", "callback", "logger"])
def test_each_bundled_part_is_recorded_as_its_config_has_it(group):
    for path in (bundled() / "configs" / group).glob("*.yaml"):
        node = yaml.safe_load(path.read_text())
        if "???" in node.values():
            continue
        part = targets.build(node, group)
        assert {key: object_node(part).get(key, "missing") for key in node} == node
        assert group == "scheduler" or list(named([part], object, group)) == [path.stem]


def test_a_lazy_model_and_a_small_loader_work():
    (made := trainer(nn.LazyLinear(3), DataLoader(toys.points(), 10), loggers=[])).fit()
    assert made.fit(max_duration="3ep")["step"] == 12


def test_every_config_key_is_a_typed_option():
    assert set(Options.__annotations__) == set(defaults())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_duraton": "1ep"}, "Did you mean 'max_duration'"),
        ({"max_duration": 10}, "needs a unit"),
        ({"lr": 0.1}, r"partial\(torch.optim.AdamW, lr=0.001\)"),
        ({"num_workers": 2}, "loader.num_workers=4"),
        ({"grad_clip": {"treshold": 1}}, "Did you mean 'grad_clip.threshold'"),
        ({"model": nn.Linear}, r"Build it first: Linear\("),
        ({"model": Logging(mlp()), "loss": F.mse_loss}, "brings its own loss"),
        ({"loss": nn.MSELoss}, r"torch.nn.MSELoss\(\)"),
        ({"train_data": None}, "nothing to train on"),
        ({"train_data": "photos/"}, "must be a Dataset"),
        ({"train_data": (torch.zeros(4, 6), torch.zeros(5))}, "different lengths: 4, 5"),
        ({"train_data": (torch.zeros(4, 6), torch.full((4, 3), 0.7))}, "Name a loss"),
        ({"algorithms": [MixUp]}, r"Build it first: MixUp\(\)"),
        ({"callbacks": [MixUp()]}, "must hold trainctl.Callback objects"),
        ({"scheduler": "cosine"}, "must be a trainctl.Schedule"),
        ({"optimizer": "adam"}, "must be like functools.partial"),
        ({"optimizer": torch.optim.Adam(mlp().parameters())}, "or no longer, in the model"),
        ({"devices": 2}, "torchrun"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(arguments, message):
    with pytest.raises(trainctl.InputError, match=message):
        trainer(**arguments).fit()
    assert not Path("run").exists()
