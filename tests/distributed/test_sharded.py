"""Starting, saving and resuming shard by shard, on real ranks."""

import json
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import runs
from tests.support.commands import SGD, callback, cli, job, sabotage
from tests.support.processes import Process, spawn

slow = pytest.mark.slow
FSDP = ["devices=2", "strategy=fsdp"]
WIDE = [*job(model=None), "model._target_=rank_toys.wide", "optimizer.lr=0.001"]
BLOCKS = [*job(model=None), "model._target_=rank_toys.blocks"]


def test_a_large_model_is_never_whole_on_a_rank_and_trains_as_in_one_process():
    cli("fit", *WIDE, *SGD, "output_dir=one")
    cli("fit", *WIDE, *SGD, *FSDP, "+algorithm.watch._target_=rank_toys.HeldWeights", "output_dir=many")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)
    assert Path("held").read_text().split() == ["0", "0"]


def test_each_rank_saves_its_rows_and_one_process_opens_them():
    cli("fit", *BLOCKS, *FSDP, "output_dir=run")
    folder = Path("run", runs.summary("run")["best_checkpoint"])
    assert {path.suffix for path in folder.iterdir()} == {".json", ".yaml", ".safetensors"}
    listed = json.loads((folder / "manifest.json").read_text())["files"]
    assert {path.name for path in folder.iterdir()} == {*listed, "manifest.json"}
    halves = [load_file(folder / f"model-00001-rank-0000{rank}.safetensors")["0.0.weight"] for rank in (0, 1)]
    assert [half.shape for half in halves] == [(4, 6), (4, 6)]

    cli("export", "run", "--format", "safetensors", "--output", "whole.safetensors")
    assert torch.equal(load_file("whole.safetensors")["0.0.weight"], torch.cat(halves))
    runs.assert_close(load_file("whole.safetensors"), runs.tensors("run", which="best"))
    assert json.loads(cli("eval", "run", "--json").out)["val/accuracy"] == runs.summary("run")["best"]["value"]


@slow
@pytest.mark.parametrize("layout", ["devices=4", "devices=1 strategy=auto"])
def test_a_run_resumes_on_another_number_of_ranks(layout):
    """The head has 3 rows, so the fourth rank's shard of it is empty."""
    kind = [*BLOCKS, "+algorithm=[ema]", "algorithm.ema.half_life=2ba", "optimizer.lr=0.01"]
    cli("fit", *kind, "output_dir=one")
    spawn("fit", *kind, *FSDP, *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    cli("resume", "run", *layout.split())
    runs.assert_close(runs.tensors("run"), runs.tensors("one"), 1e-5)
    assert json.loads(cli("eval", "run", "--json").out)["val/accuracy"] == runs.summary("run")["best"]["value"]


@slow
def test_tied_weights_are_saved_resumed_and_opened():
    kind = [*job(model=None), "model._target_=rank_toys.tied", "+algorithm=[ema]", "algorithm.ema.half_life=2ba"]
    cli("fit", *kind, "output_dir=one")
    spawn("fit", *kind, *FSDP, *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    cli("resume", "run")
    runs.assert_close(runs.tensors("run"), runs.tensors("one"), 1e-5)
    assert json.loads(cli("eval", "run", "--json").out)["val/accuracy"] == runs.summary("run")["best"]["value"]


@slow
def test_a_sharded_run_starts_from_another_ones_weights():
    cli("fit", *WIDE, *FSDP, "max_duration=1ba", "output_dir=first")
    for name, layout in (("one", []), ("many", FSDP)):
        cli("fit", *WIDE, *SGD, *layout, "seed=1", "load_weights=first", f"output_dir={name}")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)


@slow
def test_a_damaged_shard_is_passed_over():
    kind = [*BLOCKS, *FSDP, "checkpoint.interval=1ba"]
    cli("fit", *kind, "output_dir=whole")
    spawn("fit", *kind, *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    shard = Path("run", runs.summary("run")["last_checkpoint"], "state-00001-rank-00001.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert f"{shard.name} fails its checksum" in spawn("resume", "run").err
    runs.assert_close(runs.tensors("run"), runs.tensors("whole"))


@slow
def test_a_write_that_fails_on_one_rank_is_tried_again_by_all():
    result = spawn("fit", *BLOCKS, *FSDP, *callback("disk", "rank_toys.FullDiskOnce"), "output_dir=run")
    assert "No space left on device. Trying again" in result.err
    assert runs.tensors("run")["0.0.weight"].shape == (8, 6)


@slow
def test_hsdp_shards_within_a_node_and_equals_one_process():
    kind = [*BLOCKS, *SGD, "grad_clip.threshold=0.3", "+algorithm=[sam]", "+callback=[grad_norm]"]
    cli("fit", *kind, "output_dir=one")
    command = ["fit", *kind, "strategy=hsdp", "num_nodes=2", "devices=2", *callback("rows", "rank_toys.Rows")]
    command += sabotage("SIGTERM", 2)
    for status in (143, 0):  # the same command resumes the run
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        nodes = [Process(*command, "output_dir=many", env=env | {"NODE_RANK": node}) for node in "01"]
        for node in nodes:
            node.wait(status)
    assert set(Path("rows").read_text().split()) == {"4"}  # of 8, though there are four ranks
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)
    assert runs.column("many", "grad_norm/l2") == pytest.approx(runs.column("one", "grad_norm/l2"), rel=1e-4)
