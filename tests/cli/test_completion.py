import os
import pty
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import cli, refused
from trainctl.cli.main import COMMANDS
from trainctl.config.search import TorchvisionSource


@pytest.fixture(autouse=True)
def own_files(project):
    (project / "recipes").mkdir()
    (project / "recipes/mine.yaml").write_text("optimizer: sgd\nmodel: efficientnet_b0\n")
    (project / "recipes/odd $(touch ran).yaml").write_text("seed: 1\n")
    (project / "photos").mkdir()
    (project / "photos/config.yaml").write_text("data: {flavour: 1}\n")


@pytest.fixture
def offered(monkeypatch):
    def ask(line):
        monkeypatch.setenv("COMP_LINE", f"trainctl {line}")
        return cli("-sc", "query=zsh").out.splitlines()

    return ask


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", sorted(COMMANDS)),
        ("fi", ["find-lr", "fit"]),
        ("fit --mu", ["--multirun"]),
        ("export run --format to", ["torchscript"]),
        ("eval run --split=", ["--split=test", "--split=train", "--split=val"]),
        ("list al", ["algorithm"]),
        ("fit max_d", ["max_duration="]),
        ("check checkpoint.ke", ["checkpoint.keep="]),
        ("fit +re", ["+recipe="]),
        ("fit +recipe=mi", ["+recipe=mine"]),
        ("fit optimizer=sg", ["optimizer=sgd"]),
        ("fit -m optimizer=sgd,mu", ["optimizer=sgd,muon"]),
        ("fit model=efficientnet_v2_s", ["model=efficientnet_v2_s"]),
        ("fit '+algorithm=[cutmix,cut", ["+algorithm=[cutmix,cutout]"]),
        ("fit optimizer.mom", []),
        ("fit --cfg job +recipe=mine optimizer.mom", ["optimizer.momentum="]),
        ("tune optimizer=sgd,adam 'seed=range(0,3)' optimizer.mom", ["optimizer.momentum="]),
        ("fit '+algorithm=[mixup]' '~algorithm.", ["~algorithm.mixup"]),
        ("fit +recipe=absent max_d", ["max_duration="]),
        ("fit grad_clip.type=", ["grad_clip.type=adaptive", "grad_clip.type=norm", "grad_clip.type=value"]),
        ("fit loader.shuffle=f", ["loader.shuffle=false"]),
        ("resume photos data.", ["data.flavour="]),
        *((line, []) for line in ("resume ", "predict run ", "fit data.root=", "check --picture ", "nonsense ")),
    ],
)
def test_what_is_offered(offered, line, words):
    assert offered(line) == words


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_are_those_of_the_help(offered, command):
    flags, text = offered(f"{command} -"), cli("help", command).out
    assert "--help" in flags and all(flag in text for flag in flags)


def test_a_broken_config_offers_nothing_and_says_nothing(offered, project):
    (project / "configs").mkdir()
    (project / "configs/trainctl.yaml").write_text("a: [")
    assert offered("fit max_d") == []


def test_an_unknown_shell_gets_the_lines_for_the_known_ones():
    assert "trainctl -sc install=fish | source" in refused("-sc", "install=tcsh")


def test_torchvisions_names_are_its_own():
    import torchvision

    assert TorchvisionSource.names() == torchvision.models.list_models(torchvision.models)


def test_a_tab_loads_no_torch_and_for_a_flag_no_hydra():
    script = (
        "import os, sys; from trainctl.cli import main\n"
        "for line, absent in [('fit --', 'hydra'), ('fit +recipe=mine model.', 'torch'), ('fit model=vgg', 'torch')]:\n"
        "    os.environ['COMP_LINE'] = f'trainctl {line}'\n"
        "    assert main(['-sc', 'query=bash']) == 0 and absent not in sys.modules, line"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert {"--multirun", "model.name=", "model=vgg16"} <= set(done.stdout.split())


def needs(shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")


# What is typed, and the arguments that the shell then runs.
TYPED = {
    "res\tpho\t": ["resume", "photos"],
    "fit +rec\tmi\toptimizer.mom\t0.5": ["fit", "+recipe=mine", "optimizer.momentum=0.5"],
    "fit --mu\tdata.root=pho\t": ["fit", "--multirun", "data.root=photos"],
    "fit '+algorithm=[ema,cutm\t": ["fit", "+algorithm=[ema,cutmix]"],
    "fit +recipe=od\t": ["fit", "+recipe=odd $(touch ran)"],
    "fit max_dur seed=1" + "\x02" * 7 + "\t2ep": ["fit", "max_duration=2ep", "seed=1"],  # Ctrl-B goes left
}


@pytest.mark.slow
@pytest.mark.parametrize("command", [["bash", "--norc", "-i"], ["zsh", "-f", "-i"]], ids=["bash", "zsh"])
def test_tab_in_a_real_shell(project, command):
    needs(command[0])
    ours, theirs = pty.openpty()
    env = os.environ | {"HOME": str(project), "TERM": "xterm", "PS1": "ready> ", "EDITOR": "", "VISUAL": ""}
    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, start_new_session=True)

    def wait(*marks):
        screen = b""
        for mark in marks:
            while mark not in screen:
                assert select.select([ours], [], [], 120)[0], screen
                screen += os.read(ours, 65536)
            screen = screen.partition(mark)[2]

    def enter(text):
        os.write(ours, f"{text}\x05; echo $((6*7))done\n".encode())  # Ctrl-E goes to the end
        wait(b"42done", b"ready> ")

    try:
        wait(b"ready> ")
        enter(f'eval "$(trainctl -sc install={command[0]})"; show() {{ printf "%s\\n" "$@" > seen; }}')
        for typed, expected in TYPED.items():
            enter(f"trainctl {typed}\x01show ")  # Ctrl-A goes to the start
            assert [each.rstrip("/") for each in Path("seen").read_text().splitlines()] == ["trainctl", *expected]
    finally:
        shell.kill()
        shell.wait()
        os.close(ours), os.close(theirs)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_fish(project):
    needs("fish")
    lines = ["res", "fit +recipe=mine optimizer.mom", "fit data.root=pho", "fit --mu"]
    script = "trainctl -sc install=fish | source\n" + "\n".join(f"complete -C 'trainctl {line}'" for line in lines)
    env = os.environ | {"HOME": str(project)}
    done = subprocess.run(["fish", "-c", script], capture_output=True, text=True, env=env, check=True)
    assert done.stdout.splitlines() == ["resume", "optimizer.momentum=", "data.root=photos/", "--multirun"]
