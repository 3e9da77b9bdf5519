"""A language model that sees the tokens which it is to predict is refused."""

import pytest
import torch
from torch import nn

import trainctl
from tests.support import toys
from tests.support.commands import cli, refused
from trainctl.tasks import LanguageModeling, RecurrentLanguageModeling

QUIET = {"accelerator": "cpu", "display": "none", "loggers": [], "max_duration": "1ba"}


class Convolution(nn.Module):
    """It looks `ahead` tokens ahead, through a head that starts at zero."""

    def __init__(self, ahead):
        super().__init__()
        self.ahead, self.embed, self.mix, self.head = ahead, nn.Embedding(5, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 5)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens):
        padded = nn.functional.pad(self.embed(tokens).transpose(1, 2), (2 - self.ahead, self.ahead))
        return self.head(self.mix(padded).transpose(1, 2))


def test_one_token_ahead_is_enough_and_the_test_leaves_the_weights_alone():
    with pytest.raises(trainctl.InputError, match="Convolution is not causal"):
        trainctl.Trainer(LanguageModeling(Convolution(1)), toys.sequences(), **QUIET).fit()
    scores = trainctl.Trainer(LanguageModeling(model := Convolution(0)), None, toys.sequences(), **QUIET).evaluate()
    assert scores["val/perplexity"] > 4 and not model.head.weight.any()


def test_a_bidirectional_lstm():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 3, batch_first=True, bidirectional=True)

        def forward(self, tokens, state):
            return self.lstm(self.embed(tokens))[0], torch.zeros(len(tokens))

    with pytest.raises(trainctl.InputError, match="Both is not causal"):
        trainctl.Trainer(RecurrentLanguageModeling(Both()), toys.sequences(), **QUIET).fit()


def test_bert_is_refused_until_it_is_made_a_decoder(project):
    pytest.importorskip("transformers")
    (project / "text.txt").write_text("abcdefgh" * 200)
    command = ["fit", "+recipe=gpt2_text", "data.train=text.txt", "data.tokenizer=characters", "model.name=bert"]
    command += ["model.pretrained=false", "data.sequence_length=16", "max_duration=1ba", "task.prompts=[]"]
    command += ["model.options={num_hidden_layers:1,hidden_size:16,num_attention_heads:2,intermediate_size:16}"]
    assert "model.options.is_decoder=true" in refused(*command)
    assert "finished" in cli(*command, "model.options.is_decoder=true").out
