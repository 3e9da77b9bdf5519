"""How many graphs `compile=true` makes, and of what kind."""

from pathlib import Path

import pytest
import torch

from tests.support import runs
from tests.support.commands import SGD, cli, job, sabotage
from tests.support.graphs import record_graphs
from tests.support.tiny_recipes import tiny
from trainctl.runtime.compilation import Compiled

PICTURES = [*job("pictures", "convnet"), *SGD]  # 16, 16 and 8 samples an epoch, and 16 and 5 to validate


@pytest.fixture
def graphs(monkeypatch):
    return record_graphs(monkeypatch)


def fit(*overrides, run="run"):
    cli("fit", *overrides, "accelerator=cpu", "compile=true", f"output_dir={run}")


@pytest.mark.parametrize(
    ("extra", "size"),
    [
        ([], 16),
        (["microbatch_size=auto", "debug.sanity_batches=1", "+callback=[model_summary]", "task.tta=mirror"], 16),
        (["+algorithm=[mixup,label_smoothing,ema]", "task.train_metrics=true"], 16),
        (["data.train.size=44", "microbatch_size=8"], 8),
    ],
)
def test_a_job_of_fixed_shapes_gets_one_static_graph_with_its_loss(graphs, extra, size):
    fit(*PICTURES, *extra)
    (graph,) = graphs
    assert graph.with_gradients and not graph.dynamic and "cross_entropy" in graph.code
    assert {shape[0] for shape in graph.shapes} == {size}
    cli("fit", *PICTURES, *extra, "output_dir=eager")
    runs.assert_close(runs.tensors("run"), runs.tensors("eager"), 1e-6)


def test_a_users_task_gets_one_static_graph_of_its_model(graphs):
    fit(*job("sequences", "Tagger"), "task._target_=toys.Tokens")
    (graph,) = graphs
    assert not graph.dynamic and "cross_entropy" not in graph.code


def test_data_that_is_less_than_a_batch_is_compiled_too(graphs):
    fit(*job(train=10))
    assert [graph.shapes[0] for graph in graphs] == [(10, 6)]


def test_each_size_of_progressive_resizing_gets_a_static_graph(graphs):
    fit(*PICTURES, "+algorithm=[progressive_resizing]", "max_duration=10ep")
    assert [graph.shapes[0][-1] for graph in graphs] == [8, 12, 16]
    assert not any(graph.dynamic for graph in graphs)


def test_past_eight_shapes_the_rest_share_a_graph(graphs):
    torch.compiler.reset()
    doubled = Compiled(lambda values: values * 2, None, dynamic=False)
    for size in [*range(2, 30), 2]:
        assert doubled(torch.ones(size)).tolist() == [2] * size
    assert [graph.dynamic for graph in graphs] == [False] * 8 + [True]


def test_results_of_a_cuda_graph_outlive_its_next_replay(monkeypatch):
    memory = torch.zeros(())
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda value: (None, memory.copy_(value)))
    replay = Compiled(print, "reduce-overhead", dynamic=False)
    assert [replay(torch.tensor(value))[1] for value in (1.0, 2.0)] == [1, 2]


@pytest.mark.slow
def test_gpt2_is_compiled_once_although_it_evaluates_and_generates(graphs):
    fit(*tiny("gpt2_text"), "max_duration=1ep")
    (graph,) = graphs
    assert not graph.dynamic and "is_causal = True" in graph.code  # which lets a GPU use flash attention
    assert list(Path("run/samples").iterdir())


@pytest.mark.slow
def test_texts_of_any_length_share_a_dynamic_graph(graphs):
    fit(*tiny("bert_text_classification"), "max_duration=1ep")
    assert [graph.dynamic for graph in graphs] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gan_fashion_mnist", "vilt_pretrain"])
def test_a_task_that_calls_parts_of_its_model_is_compiled_too(graphs, recipe):
    overrides = [*tiny(recipe), "max_duration=3ba", "log_interval=1ba"]
    fit(*overrides)
    cli("fit", *overrides, "accelerator=cpu", "output_dir=eager")
    assert graphs and all(graph.with_gradients for graph in graphs)
    loss = next(name for name in runs.rows("run")[0] if name.startswith("train/loss"))
    assert runs.column("run", loss) == pytest.approx(runs.column("eager", loss), rel=1e-4)


@pytest.mark.slow
def test_the_real_compiler_resumes_exactly_at_an_epochs_short_batch():
    overrides = [*job(), "+model.dropout=0.3", *SGD, "compile=true", *sabotage("SIGTERM", 2)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")
