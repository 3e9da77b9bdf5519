"""`char_lstm` and `text_corpus`, against truncated back-propagation written by hand."""

import json
import math
import random
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainctl
from tests.inference.samples import labels
from tests.support import runs
from tests.support.commands import SGD, cli, refused, sabotage
from tests.support.meta import meta_steps
from tests.support.processes import spawn
from trainctl.data.text import character_corpus
from trainctl.models import CharLSTM
from trainctl.tasks.language_modeling import generation

_words = random.Random(0)
TRAIN, VAL = (" ".join(_words.choices(["the", "café", "is", "open\n", "now"], k=size)) for size in (45, 12))
VOCABULARY = sorted(set(TRAIN))
STREAMS, LENGTH = 5, 8
STEPS = (len(TRAIN) - 1) // (STREAMS * LENGTH)
LSTM = [
    *("+recipe=char_lstm", "data.train=train.txt", "data.val=val.txt", "accelerator=cpu", "log_interval=1ba"),
    *("model.hidden_size=12", "model.embedding_size=6", f"batch_size={STREAMS}", f"data.sequence_length={LENGTH}"),
    *(f"max_duration={(STEPS + 3) * STREAMS * LENGTH}tok", "eval_interval=null", "data.eval_context=4"),
]
PLAIN = [*LSTM, *SGD, "optimizer.lr=1", "scheduler=constant", "grad_clip.threshold=0.25"]


@pytest.fixture(autouse=True)
def texts(project):
    (project / "train.txt").write_text(TRAIN, encoding="utf-8")
    (project / "val.txt").write_text(VAL, encoding="utf-8")


def numbered(text):
    return torch.tensor([VOCABULARY.index(character) for character in text])


def by_hand(carry=True):
    """With torch's own stacked LSTM. Returns the weights by `CharLSTM`'s names, and the losses."""
    torch.manual_seed(0)
    ours, lstm = CharLSTM(len(VOCABULARY) + 1, 6, 12), nn.LSTM(6, 12, 2, batch_first=True)
    names = {name: f"lstms.{name[-1]}.{name[:-1]}0" for name in lstm.state_dict()}
    lstm.load_state_dict({name: ours.state_dict()[other] for name, other in names.items()})
    parameters = [*ours.embedding.parameters(), *lstm.parameters(), *ours.head.parameters()]
    optimizer, tokens, used = torch.optim.SGD(parameters, 1, momentum=0.9), numbered(TRAIN), STEPS * STREAMS * LENGTH
    inputs, targets = tokens[:used].view(STREAMS, -1), tokens[1 : used + 1].view(STREAMS, -1)
    state, losses = None, []
    for step in [*range(STEPS), *range(3)]:
        window = slice(step * LENGTH, (step + 1) * LENGTH)
        features, state = lstm(ours.embedding(inputs[:, window]), state if step and carry else None)
        state = tuple(part.detach() for part in state)
        loss = F.cross_entropy(ours.head(features).transpose(1, 2), targets[:, window])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.25)
        optimizer.step()
        losses.append(loss.item())
    return {**ours.state_dict(), **{names[name]: value for name, value in lstm.state_dict().items()}}, losses


@pytest.mark.parametrize("extra", [[], ["microbatch_size=2"], ["microbatch_size=1"], ["eval_interval=2ba"]])
def test_the_state_is_carried_as_in_a_hand_written_loop(extra):
    cli("fit", *PLAIN, *extra, "output_dir=run")
    weights, losses = by_hand()
    runs.assert_close(runs.tensors("run"), weights, 1e-5)
    assert list(runs.column("run", "train/loss").values()) == pytest.approx(losses, abs=1e-5)
    assert (weights["head.weight"] - by_hand(carry=False)[0]["head.weight"]).abs().max() > 1e-2


def test_a_retry_after_running_out_of_memory_starts_from_the_same_state(monkeypatch):
    forward, passes = CharLSTM.forward, []

    def hungry(self, tokens, state=None):
        passes.extend([len(tokens)] * self.training)
        if self.training and len(passes) in (3, 5):  # the second time, after a microbatch has passed
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, tokens, state)

    monkeypatch.setattr(CharLSTM, "forward", hungry)
    cli("fit", *PLAIN, "microbatch_size=auto", "output_dir=run")
    assert passes[:6] == [5, 5, 5, 3, 2, 2]
    runs.assert_close(runs.tensors("run"), by_hand()[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "amp_bf16"])
def test_a_killed_run_resumes_with_its_state(precision):
    command = ["fit", *LSTM, "model.dropout=0.2", f"precision={precision}", "checkpoint.interval=1ba"]
    command += sabotage("SIGKILL", 4)
    spawn(*command, "output_dir=parts", status=-signal.SIGKILL)
    assert "Resuming from" in cli("resume", "parts").err
    cli(*command, "output_dir=whole")
    runs.assert_same_ending("whole", "parts")


@pytest.mark.slow
def test_the_update_and_the_state_do_not_depend_on_the_ranks():
    spawn("fit", *PLAIN, "max_duration=2ba", "devices=2", "output_dir=run")
    cli("resume", "run", "max_duration=4ba", "devices=1")
    spawn("resume", "run", f"max_duration={STEPS + 3}ba", "devices=2")
    runs.assert_close(runs.tensors("run"), by_hand()[0], 1e-5)


def test_perplexity_counts_each_character_once_whatever_the_batch_size():
    cli("fit", *PLAIN, "output_dir=run")
    trained, tokens, losses = trainctl.load("run"), numbered(VAL), []
    for target in range(1, len(tokens)):
        start = max(0, (target - 5) // LENGTH * LENGTH)
        losses.append(F.cross_entropy(trained(tokens[None, start:target])[0][0, -1], tokens[target]).item())
    expected = sum(losses) / len(losses)
    for size in (1, 4):
        scores = json.loads(cli("eval", "run", f"eval_batch_size={size}", "--json").out)
        assert scores == pytest.approx({"val/loss": expected, "val/perplexity": math.exp(expected)}, rel=1e-5)
    sample = next(Path("run/samples").iterdir()).read_text(encoding="utf-8")
    assert len(sample) == 301 and set(sample) <= set(VOCABULARY)


def test_predict_continues_each_prompt_as_the_model_does_by_hand(monkeypatch):
    cli("fit", *LSTM, "optimizer.lr=0.1", "max_duration=40ba", "output_dir=run")
    monkeypatch.setattr(generation, "_STRIDE", 4)
    trained, prompts, expected = trainctl.load("run"), ["the café is ", "no"], []
    for text in prompts:
        for _ in range(12):
            text += VOCABULARY[trained(numbered(text)[None])[0][0, -1, :-1].argmax()]
        expected.append(text[-12:])
    greedy = ("task.generation.temperature=0", "task.generation.max_new_tokens=12")
    assert labels("run", *prompts, *greedy) == expected and expected[0] != expected[1]
    assert [len(row["prediction"]) for row in trained.predict(["", "unknown: \u4e2d"])] == [300, 300]
    assert trained.predict(numbered("no")[None]) == [{"prediction": trained.predict("no")[0]["prediction"]}]


def test_a_causal_model_of_characters_continues_text_and_exports():
    Path("bigram.py").write_text(
        "import torch\ndef model(vocab_size):\n    return torch.nn.Embedding(vocab_size, vocab_size)"
    )
    data = ("data=text_corpus", "data.train=train.txt", "data.sequence_length=8", "batch_size=8", "accelerator=cpu")
    task = ("task=language_modeling", "model._target_=bigram.model", "task.generation.temperature=0")
    cli("fit", *data, *task, "optimizer.lr=0.5", "output_dir=run")
    assert labels("run", "the c", "task.generation.max_new_tokens=4") == ["afé "]
    assert Path(cli("export", "run", "--format=pt2").out.strip()).exists()


def test_the_batch_size_cannot_leave_the_number_of_streams():
    assert "'batch_size' must be 5 throughout" in refused("fit", *LSTM, "data.streams=5", "batch_size=4")
    assert "one step needs 4,001. Lower batch_size" in refused("fit", *LSTM, "batch_size=500")


def test_without_streams_the_windows_are_shuffled_and_independent():
    cli("fit", *LSTM, "data.streams=null", "output_dir=run")
    assert runs.summary("run")["status"] == "finished" and not runs.tensors("run", "extra")


def test_a_step_never_waits_for_the_device():
    state = meta_steps([*LSTM, "microbatch_size=2"])
    assert state.task.get_extra_state()["carried"].is_meta and state.clock.tokens == 2 * STREAMS * LENGTH


def corpus(content, **arguments):
    Path("text.txt").write_bytes(content)
    (data := character_corpus.CharacterCorpus("text.txt", sequence_length=LENGTH, **arguments)).setup(0)
    return data


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    clean, saved = corpus(TRAIN.encode()), corpus(TRAIN.replace("\n", newline).encode(encoding))
    assert saved.info == clean.info and saved.info.preprocessing["vocabulary"] == "".join(VOCABULARY)


def test_the_end_is_held_out_and_strange_characters_are_named(capsys):
    data = corpus((TRAIN + "🙂").encode(), val_fraction=0.1)
    targets = data.datasets["val"].tensors[1].flatten()
    held = round(0.1 * (len(TRAIN) + 1))
    assert targets[targets >= 0].tolist() == [*numbered(TRAIN[2 - held :]).tolist(), len(VOCABULARY)]
    assert "'🙂'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"", {}, "is empty"),
        (TRAIN.encode() + b"\0", {}, "zero bytes"),
        (TRAIN.encode("cp1252"), {"encoding": "utf-8"}, "is not utf-8 text"),
        (TRAIN.encode(), {"encoding": "utf-9"}, "no text encoding 'utf-9'"),
        (TRAIN.encode(), {"val": "missing.txt"}, "does not exist"),
        (TRAIN.encode() * 10, {}, "held in memory, up to 1,000"),
    ],
    ids=["empty", "binary", "wrong encoding", "unknown encoding", "missing", "too large"],
)
def test_a_file_that_is_no_text_is_refused(content, arguments, message, monkeypatch):
    monkeypatch.setattr(character_corpus, "MAX_BYTES", 1000)
    with pytest.raises(trainctl.InputError, match=message):
        corpus(content, **arguments)
