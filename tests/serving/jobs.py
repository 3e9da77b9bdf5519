"""Tiny jobs of each kind."""

import socket
from pathlib import Path

from PIL import Image

from tests.inference.samples import photos

COMMON = ["accelerator=cpu", "loader.num_workers=0", "log_interval=1ba", "batch_size=8"]
TEXT = "the cat sees the hat. the dog eats the mat. the cow sees the mat.\n" * 30
SERVE = ["+callback=[serve]", "callback.serve.port=0"]
DAWDLE = ["+callback.dawdle._target_=page_toys.Dawdle"]
ENDLESS = ["max_duration=100000ba", "eval_interval=50ba", "checkpoint.interval=1dur", *DAWDLE]
# With this in `sitecustomize`, the server process does not start until the file `signal_file` exists.
SLOW_PAGE = """
import time
while "trainctl.serving.web.server" in " ".join(sys.orig_argv) and not os.path.exists({signal_file!r}):
    time.sleep(0.05)
"""
SCRIPTED = ["+callback.serve._target_=page_toys.ScriptedServe"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def flat(path):
    """A picture for which `page_toys.Net` raises."""
    Image.new("RGB", (16, 16), "white").save(path)


def images():
    photos("photos", 8)
    data = ["data=image_folder", "data.root=photos", "data.image_size=16", "data.val_fraction=0.25"]
    return [*data, "model._target_=page_toys.Net", "max_duration=2ep", *COMMON]


def characters():
    Path("text.txt").write_text(TEXT)
    model = ["model.embedding_size=8", "model.hidden_size=16", "model.dropout=0.2", "task.generation.max_new_tokens=4"]
    data = ["data.train=text.txt", "data.sequence_length=16", "data.eval_context=4"]
    return ["+recipe=char_lstm", *data, *model, "max_duration=4ba", "eval_interval=2ba", *COMMON]


def gpt():
    """A tiny GPT-2 in the folder `gpt`, whose tokens are bytes. It has no end of text, so outputs have full length."""
    import pytest

    transformers = pytest.importorskip("transformers", reason="needs the finetune extra")
    from tokenizers import ByteLevelBPETokenizer

    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], vocab_size=256, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer).save_pretrained("gpt")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 32, "vocab_size": 256}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    Path("text.txt").write_text(TEXT)
    data = ["data.train=text.txt", "data.sequence_length=16", "task.prompts=[]"]
    return ["+recipe=gpt2_text", "model.name=gpt", *data, "max_duration=4ba", "eval_interval=2ba", *COMMON]
