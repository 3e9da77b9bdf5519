"""The mix of losses, and each of them."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support import runs
from tests.support.commands import SGD, cli, refused
from tests.vilt.vilt_support import WORDS, food, info, inputs, pairs, tiny, write_csv
from trainctl.core.draws import seed_cpu
from trainctl.data import ImageTextTable
from trainctl.models import Vilt
from trainctl.tasks import ImageTextMatching, MaskedLanguage, Pretraining
from trainctl.tasks.image_text_pretraining.alignment import transport_distance
from trainctl.tasks.image_text_pretraining.pairs import PairBatch

SPECIAL = {word: index for index, word in enumerate(WORDS[:5])}
OWN = """
from trainctl.tasks import Objective

class Small(Objective):
    def forward(self, model, pairs):
        return {"loss": model(**pairs.inputs).square().mean(1)}
"""


def job(hub):
    plain = ["model.dropout=0", "task.objectives.mlm.probability=0.4", "max_duration=4ba", "data.val_fraction=0.35"]
    return ["+recipe=vilt_pretrain", f"data.train={pairs()}", *tiny(hub, False), *SGD, "optimizer.lr=0.02", *plain]


def task(hub, **objectives):
    return Pretraining(Vilt(None, str(hub / "vilt"), prompts="none", data_info=info()), objectives, SPECIAL).eval()


def same_runs(first, second):
    runs.assert_close(runs.tensors(first), runs.tensors(second), 1e-5)
    for name in ("train/loss", "train/loss_mlm", "val/loss", "val/loss_itm"):
        assert runs.column(first, name) == pytest.approx(runs.column(second, name), abs=1e-4, nan_ok=True)


def test_microbatches_give_the_update_of_one_pass(hub):
    cli("fit", *job(hub), "output_dir=one")
    cli("fit", *job(hub), "microbatch_size=3", "eval_batch_size=2", "output_dir=many")
    same_runs("one", "many")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_give_it_too_even_when_one_has_no_sample(hub, strategy):
    overrides = [
        *job(hub),
        "batch_size=17",
        "microbatch_size=5",
        "task.objectives.mlm.probability=0.9",
    ]  # of 18 samples
    cli("fit", *overrides, "output_dir=one")
    cli("fit", *overrides, "devices=2", f"strategy={strategy}", "output_dir=many")
    same_runs("one", "many")


def test_the_update_is_that_of_the_weighted_means(hub):
    mix = task(hub, itm=ImageTextMatching(0.5), mlm=MaskedLanguage(3.0, 0.6))
    texts = {name: inputs((3, 9, 5))[name] for name in ("input_ids", "attention_mask")}
    batch = inputs(), {"wrong_text": texts, "has_wrong": torch.tensor([True, False, True]), "seeds": torch.arange(3)}
    outputs, masked = mix(batch), mix.objectives.mlm.count(PairBatch(batch[0], **batch[1])).sum()
    expected = 0.5 * outputs["itm"]["loss"].sum() / 2 + 3 * outputs["mlm"]["loss"].sum() / masked

    class Step:
        def sum(self, tensor):
            return tensor

        def optimize(self, batch):
            self.loss = mix.loss(mix(batch), batch)

    mix.train_step(step := Step(), batch)
    assert outputs["itm"]["loss"][1] == 0 and masked not in (0, 2, 3)
    torch.testing.assert_close(step.loss.sum / step.loss.count, expected)


def test_an_objective_of_ones_own_is_mixed_in_and_logged(hub):
    Path("mine.py").write_text(OWN)
    own = [
        "+task.objectives.small._target_=mine.Small",
        "+task.objectives.small.weight=2",
        "task.objectives.itm.weight=0",
    ]
    cli("fit", *job(hub), *own, "output_dir=run")
    logged = runs.summary("run")["metrics"]
    assert "val/loss_itm" not in logged
    assert logged["val/loss"] == pytest.approx(logged["val/loss_mlm"] + 2 * logged["val/loss_small"], rel=1e-5)
    assert len(json.loads(cli("predict", "run", "pairs/0.png", "--format", "jsonl").out)["prediction"]) == 16


def test_masked_language_loss_equals_that_of_vilt_for_masked_lm(hub):
    transformers = pytest.importorskip("transformers")
    mix, given = task(hub, mlm=MaskedLanguage(probability=0.7)), inputs()
    batch = PairBatch(given, {}, torch.ones(3), torch.arange(3))
    ids, chosen = mix.objectives.mlm.masked(batch)
    reference = transformers.ViltForMaskedLM.from_pretrained(hub / "vilt")
    expected = reference(**given | {"input_ids": ids}, labels=torch.where(chosen, given["input_ids"], -100)).loss
    torch.testing.assert_close(mix.objectives.mlm(mix.model, batch)["loss"].sum() / chosen.sum(), expected)


def test_masking_has_berts_proportions_and_spares_special_tokens(hub):
    ids = torch.tensor([2, *[7] * 40, 3, 8]).repeat(2000, 1)
    given = {"input_ids": ids, "attention_mask": (torch.arange(43) < 42).expand_as(ids)}
    masked, chosen = task(hub, mlm=MaskedLanguage()).objectives.mlm.masked(
        PairBatch(given, {}, ids, torch.arange(2000))
    )
    assert not chosen[:, [0, 41, 42]].any() and torch.equal(masked[~chosen], ids[~chosen])
    shares = [chosen[:, 1:41], masked[chosen] == 4, masked[chosen] == 7]
    assert [each.float().mean().item() for each in shares] == pytest.approx(
        [0.15, 0.8 + 0.1 / 15, 0.1 + 0.1 / 15], abs=0.01
    )
    assert chosen.sum(1).float().var().item() == pytest.approx(40 * 0.15 * 0.85, rel=0.1)  # drawn independently


def test_matching_labels_the_pair_that_the_model_saw(hub):
    mix, given = task(hub, itm=ImageTextMatching(alignment=0)), inputs((4,) * 3)
    wrong = {name: inputs((9, 3, 6))[name] for name in ("input_ids", "attention_mask")}
    true, false = (mix((each, None)).log_softmax(1) for each in (given, given | wrong))
    were_true = []
    for start in range(0, 60, 3):
        batch = PairBatch(given, wrong, torch.ones(3, dtype=torch.bool), torch.arange(start, start + 3))
        losses = mix.objectives.itm(mix.model, batch)["loss"]
        were_true.append((losses + true[:, 1]).abs() < 1e-5)
        assert (were_true[-1] ^ ((losses + false[:, 0]).abs() < 1e-5)).all()
    assert 20 < torch.cat(were_true).sum() < 40


def test_a_wrong_text_is_none_of_the_images_own():
    pairs()
    write_csv("pairs/t.csv", [("image", "text"), ("0.png", "a"), ("0.png", "b"), ("1.png", "a"), ("2.png", "c")])
    data = ImageTextTable(train="pairs/t.csv", label_column=None, val_fraction=0)
    data.setup(0)
    seed_cpu(0)
    split = data.datasets["train"]
    assert {tuple(split[0][1][0]) for _ in range(30)} == {tuple(split[3][0]["text"])}


def test_transport_finds_the_best_pairing_and_ignores_padding():
    torch.manual_seed(0)
    words = torch.randn(2, 5, 32)
    patches = torch.cat([words[:, [2, 0, 1]] + 0.3 * torch.randn(2, 3, 32), torch.randn(2, 4, 32)], 1)
    is_word = torch.tensor([[True] * 3 + [False] * 2, [False] * 5])
    distance = transport_distance(words, patches, is_word, (torch.arange(7) < 3).expand(2, 7))
    best = (1 - F.cosine_similarity(words[0, [2, 0, 1]], patches[0, :3])).mean()
    torch.testing.assert_close(distance, torch.stack([best, torch.tensor(0.0)]), atol=1e-4, rtol=0)


def test_fine_tuning_starts_from_a_pretraining_run(hub):
    cli("fit", *job(hub), "output_dir=pre")
    cli(
        "fit",
        "+recipe=vilt_food101",
        f"data.root={food()}",
        *tiny(hub),
        "model.pretrained=./pre",
        "max_duration=1ba",
        "output_dir=fine",
    )
    key = "encoder.layer.0.output.dense.weight"
    assert torch.equal(runs.tensors("fine")[f"backbone.{key}"], runs.tensors("pre", which="best")[f"backbone.{key}"])
    assert not torch.equal(
        runs.tensors("fine")[f"backbone.{key}"], load_file(hub / "vilt/model.safetensors")[f"vilt.{key}"]
    )


def test_mistakes_in_the_mix_are_named(hub):
    assert "weight above 0" in refused("fit", *job(hub), "task.objectives.itm.weight=0", "task.objectives.mlm.weight=0")
    assert "needs a _target_" in refused("fit", *job(hub), "+task.objectives.mine.weight=1")
    assert "task=pretraining" in refused(
        "fit", "+recipe=vilt_pretrain", "data.train=pairs/all.csv", *tiny(hub, False), "task=classification"
    )
