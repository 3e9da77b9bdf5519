"""The forms of override, recipes, and the user's own folders."""

import codecs
from pathlib import Path

import pytest

from trainctl.config.compose import compose, recompose
from trainctl.config.groups import bundled, flatten
from trainctl.config.layers import Library
from trainctl.config.validate import check_settings, validate
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError

CIFAR = "+recipe=cifar10_resnet50"


def config(*arguments):
    return compose(list(arguments)).config


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def test_the_defaults_are_the_quickstart_and_the_dataclasses_agree():
    assert config() == config("+recipe=quickstart") == config("recipe=quickstart")
    assert check_settings(config("project_dir=null")) == Settings()


def test_the_cifar_recipe():
    job = config(CIFAR)
    assert (job["name"], job["max_duration"], job["batch_size"]) == ("cifar10_resnet50", "90ep", 256)
    assert (job["model"]["name"], job["model"]["stem"]) == ("resnet50", "cifar")
    assert job["optimizer"]["_target_"] == "trainctl.optim.DecoupledSGDW"
    assert set(job["algorithm"]) == {"progressive_resizing", "mixup", "label_smoothing"}


@pytest.mark.parametrize(
    ("arguments", "entries"),
    [
        ([CIFAR, "+algorithm=[ema]"], "progressive_resizing mixup label_smoothing ema"),
        (["+algorithm=[ema]", CIFAR], "progressive_resizing mixup label_smoothing ema"),
        ([CIFAR, "+algorithm=ema", "+algorithm=sam"], "progressive_resizing mixup label_smoothing ema sam"),
        ([CIFAR, "~algorithm.mixup"], "progressive_resizing label_smoothing"),
        ([CIFAR, "~algorithm=mixup"], "progressive_resizing label_smoothing"),
        ([CIFAR, "algorithm.mixup=null"], "progressive_resizing label_smoothing"),
        ([CIFAR, "algorithm=[cutmix]"], "cutmix"),
        ([CIFAR, "algorithm=[]"], ""),
        (["algorithm.mixup.alpha=1", "+algorithm=[mixup]"], "mixup"),
    ],
)
def test_list_groups(arguments, entries):
    job = config(*arguments)["algorithm"]
    assert list(job) == entries.split()
    assert all("_target_" in entry for entry in job.values())


@pytest.mark.parametrize("again", ["+algorithm=[mixup]", "algorithm=[mixup]"])
def test_choosing_an_entry_again_keeps_the_recipes_tuning(again):
    write("recipes/mine.yaml", "defaults: [cifar10_resnet50]\nalgorithm: {mixup: {alpha: 0.7}}")
    assert config("+recipe=mine", again)["algorithm"]["mixup"]["alpha"] == 0.7


def test_a_swapped_optimizer_takes_its_own_rates_and_says_so():
    composed = compose([CIFAR, "optimizer=adamw"])
    assert composed.config["optimizer"] == config()["optimizer"]
    (note,) = composed.notes
    assert "momentum" in note
    assert "lr=0.003" in note
    assert config(CIFAR, "optimizer.lr=1e-3", "optimizer=adamw")["optimizer"]["lr"] == 1e-3
    assert compose([CIFAR, "optimizer=decoupled_sgdw"]).config == config(CIFAR)


def test_a_swap_keeps_the_tuning_that_the_new_option_has():
    assert config(CIFAR, "model=resnet18")["model"] == config(CIFAR)["model"] | {"name": "resnet18"}
    assert "stem" not in config(CIFAR, "model=resnet20")["model"] | config(CIFAR, "model=vgg11")["model"]
    assert config(CIFAR, "scheduler=constant")["scheduler"]["warmup"] == "0.05dur"


def test_a_recipe_that_extends_another_swaps_by_the_same_rule():
    write(
        "recipes/mine.yaml",
        "defaults:\n  - cifar10_resnet50\n  - override /optimizer: adamw\n  - /algorithm: [ema]\n"
        "  - _self_\noptimizer: {eps: 0.5}\nalgorithm: {mixup: null}",
    )
    job = config("+recipe=mine")
    assert job["optimizer"] == config()["optimizer"] | {"eps": 0.5}
    assert (job["name"], job["batch_size"]) == ("mine", 256)
    assert list(job["algorithm"]) == ["progressive_resizing", "label_smoothing", "ema"]


@pytest.mark.parametrize(
    "text",
    [
        "defaults:\n  - override /model: resnet20\n  - override /logger: [csv]\n",
        "# @package _global_\ndefaults:\n  - /model: resnet20\n  - override /logger: csv\n  - _self_\n",
        "defaults:\n  - model: resnet20\n  - override logger: [csv]\n",
        "model: resnet20\nlogger: [csv]\n",
    ],
)
def test_ways_to_choose_in_a_recipe(text):
    write("recipes/mine.yaml", text)
    assert config("+recipe=mine") == config("model=resnet20", "logger=[csv]", "name=mine")


def test_a_recipes_auto_microbatch_gives_way_to_fsdp_and_a_typed_one_does_not():
    composed = compose([CIFAR, "strategy=fsdp"])
    assert composed.config["microbatch_size"] is None
    assert "drops microbatch_size=auto" in composed.notes[0]
    assert config(CIFAR, "strategy=fsdp", "microbatch_size=auto")["microbatch_size"] == "auto"


def test_another_target_inherits_no_arguments():
    assert config("model.hidden=4", "model._target_=toys.mlp")["model"] == {"_target_": "toys.mlp", "hidden": 4}
    write("recipes/mine.yaml", "model: {_target_: toys.mlp, hidden: 4}\ndata: {augment: {_target_: torch.nn.Identity}}")
    assert config("+recipe=mine")["model"] == {"_target_": "toys.mlp", "hidden": 4}
    assert config("+recipe=mine")["data"]["augment"] == {"_target_": "torch.nn.Identity"}
    assert config("+recipe=mine", "model=small_cnn")["model"] == config()["model"]


def test_the_users_folders_come_first():
    write("configs/model/small_cnn.yaml", "_target_: toys.mlp")
    write("configs/model/wide.yml", "defaults: [resnet20]\nwidth: 32")
    write("configs/callback/flat.yaml", "_target_: toys.A")
    write("configs/callback/named.yaml", "first: {_target_: toys.B}\nsecond: {_target_: toys.C}")
    write(
        "configs/experiment/short.yaml",
        "# @package _global_\ndefaults:\n  - override /optimizer: sgd\nmax_duration: 1ep",
    )
    write("recipes/cifar10_resnet50.yaml", "seed: 5")
    assert config()["model"] == {"_target_": "toys.mlp"}
    assert config("model=wide")["model"] == config("model=resnet20", "model.width=32")["model"]
    assert list(config("+callback=[flat,named]")["callback"]) == ["flat", "first", "second"]
    assert config("+experiment=short") == config("optimizer=sgd", "max_duration=1ep")
    assert config(CIFAR)["seed"] == 5


@pytest.mark.parametrize(
    "name",
    [
        "my photos",
        "lr=0.1",
        "照片 数据",
        "photos (1)",
        "run#2",
        "it's",
        "a[1]",
        "2024",
        "1.10",
        "naïve",
        "a,b",
        "x:y",
        "a\\b",
        "~x",
        "50%",
    ],
)
def test_paths_need_only_the_shells_quoting(project, name):
    (project / name).mkdir()
    for typed in (project / name, f"./{name}", *[name] * (name not in ("a,b", "~x"))):
        job = config("data=cifar10", f"data.root={typed}", f"output_dir={typed}")
        validate(job)
        assert job["data"]["root"] == job["output_dir"] == str(project / name)


def test_a_tilde_is_the_home_folder(monkeypatch, project):
    monkeypatch.setenv("HOME", str(project))
    job = config("data=cifar10", "data.root=~/照片", "checkpoint.dir=~/saves")
    validate(job)
    assert (job["data"]["root"], job["checkpoint"]["dir"]) == (f"{project}/照片", f"{project}/saves")


def test_lists_and_interpolation():
    job = config("data=torch_dataset", "data.classes=[猫,狗]", "name=lr${optimizer.lr}", "optimizer.betas.1=0.9")
    assert (job["data"]["classes"], job["name"], job["optimizer"]["betas"]) == (["猫", "狗"], "lr0.003", [0.9, 0.9])


def test_a_stored_config_is_text_and_secrets_stay_out_of_it(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    monkeypatch.setenv("TOKENIZER", "plain")
    job = config("+model.key=k-${oc.env:MY_API_KEY}", "+model.copy=${model.key}", "name=${oc.env:TOKENIZER}")
    assert (job["model"]["copy"], job["name"]) == ("k-${oc.env:MY_API_KEY}", "plain")
    job["name"] = "${not.a.key}"
    assert recompose(job, []).config == job


CLEAN = "# Größe\nbatch_size: 32\noptimizer:\n  lr: 1e-2\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        ("---\n\n" + CLEAN.replace("\n", " \t\n")).encode(),
        CLEAN.replace("  lr", "\xa0\xa0lr").encode(),
    ],
)
@pytest.mark.parametrize("suffix", ["yaml", "yml"])
def test_yaml_as_people_save_it(saved, suffix):
    write(f"recipes/mine.{suffix}", saved)
    assert config("+recipe=mine") == config("name=mine", "batch_size=32", "optimizer.lr=0.01")


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("seed: 1\noptimizer:\n\tlr: 0.1\n", r"mine.yaml, line 3: .* tab"),
        ("seed: 1\nbatch_size: 2\nseed: 3\n", "mine.yaml, line 3: found duplicate key seed"),
        ("seed: [1\n", "mine.yaml, line"),
        ("seed:1\n", "space after ':'"),
        ("name: Größe".encode("cp1252"), "line 1: this is not UTF-8"),
        ("defaults: [mine]", "circle"),
        ("defaults: [cifar10_resnet5]", "Did you mean 'cifar10_resnet50'"),
        ("name: ${nme}", "'name': Interpolation key 'nme' not found"),
        (BOMB, "100,000 values"),
        ("#" * 2_000_000, "1 MB"),
    ],
    ids=range(10),
)
def test_bad_yaml_is_named(saved, message):
    write("recipes/mine.yaml", saved)
    with pytest.raises(InputError, match=message):
        config("+recipe=mine")


def test_every_bundled_key_has_a_comment():
    files = [*bundled().glob("configs/**/*.yaml"), *bundled().glob("recipes/*.yaml")]
    lines = [(path.name, line) for path in files for line in path.read_text().splitlines()]
    bare = [
        (name, line)
        for name, line in lines
        if ": " in line and "#" not in line and not line.lstrip().startswith(("-", "_"))
    ]
    assert len(files) > 20
    assert not bare
    assert all(path.read_text().startswith("# ") for path in files)


@pytest.mark.slow
@pytest.mark.parametrize(
    "group", ["recipe", "task", "model", "data", "optimizer", "scheduler", "algorithm", "callback", "logger"]
)
def test_every_bundled_recipe_and_option_validates(project, group):
    library = Library()
    for name in library.options(group):
        choice = f"{'+' * (group in ('recipe', 'algorithm', 'callback', 'logger'))}{group}={name}"
        required = [
            f"{key}={project}" for key, value in flatten(compose([choice], library).config).items() if value == "???"
        ]
        composed = compose([choice, *required], library)
        assert isinstance(validate(composed.config, composed.invented), Settings), choice


@pytest.mark.parametrize("text", ["target: toys.A\nstd: 0.1", "noise:\n  std: 0.1", "# not saved yet"])
def test_an_option_that_would_add_nothing_is_refused(text):
    write("configs/algorithm/noise.yaml", text)
    with pytest.raises(InputError, match=r"configs/algorithm/noise\.yaml adds no algorithm.*_target_"):
        config("+algorithm=[noise]")
