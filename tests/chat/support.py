"""Tiny chat models with differently shaped templates, files for them, and an independent way to score a dialogue."""

import json
from pathlib import Path

import torch

SPECIAL = ["<pad>", "<bos>", "<eos>", "<eot>", "<start>"]

TEMPLATES = {
    # As SmolLM2 and Qwen: a default system turn, and a line break after the end token.
    "chatml": (
        "{% if messages[0].role != 'system' %}<start>system\nBe kind.<eot>{{ '\n' }}{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<eot>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant{{ '\n' }}{% endif %}"
    ),
    # As Gemma: it writes the start token, trims, and refuses a system turn.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "{{ m.role[0] }}:\n{{ m.content | trim }}<eot>{% endfor %}{% if add_generation_prompt %}a:{{ '\n' }}{% endif %}"
    ),
    # As Llama 2: no generation prompt, spaces around a reply, and the end-of-text token after it.
    "inst": (
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
        "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
    # As Qwen3: only the last reply keeps its reasoning.
    "thinking": (
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "<eot>{% endfor %}{% if add_generation_prompt %}<start>assistant{{ '\n' }}{% endif %}"
    ),
    "none": None,
}

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
KINDS = {
    "llama": {**SIZES, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen2": {**SIZES, "num_key_value_heads": 2, "tie_word_embeddings": False},
    "mistral": {**SIZES, "num_key_value_heads": 2, "sliding_window": 24},
    "gemma2": {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
COMMON = ["accelerator=cpu", "loader.num_workers=0", "log_interval=1ba", "task.prompts=[]", "batch_size=4"]
SFT = ["+recipe=chat_sft", "model.name=./tiny", "data.train=chats.jsonl", *COMMON]
DPO = ["+recipe=chat_dpo", "data.train=preferences.jsonl", *COMMON]
ANIMALS = ["cat", "dog", "cow", "hen", "owl", "fox", "elk", "bee", "ant", "yak", "eel", "ram"]


def save_model(folder, template="chatml", kind="llama", dtype=torch.float32, **options):
    """Write a random model on bytes, whose tokenizer adds a start token, and whose turns need not end with `<eos>`."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "he"]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("Ġ", "t"), ("h", "e")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>"
    )
    if kind == "qwen2":  # its tokenizer class would otherwise add a token for this
        tokenizer.unk_token = "<pad>"
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **special | KINDS[kind] | options)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def dialogues():
    """Of uneven lengths, with one or two replies."""
    return [
        turns(f"Name the {animal}", f"the {animal}" * (1 + number % 3), *["Again", animal] * (number % 2))
        for number, animal in enumerate(ANIMALS)
    ]


def preferences():
    return [
        {"prompt": f"Call the {animal}", "chosen": f"please, {animal}", "rejected": "come" + "!" * (1 + number % 4)}
        for number, animal in enumerate(ANIMALS)
    ]


def write_files():
    write_rows("chats.jsonl", [{"messages": messages} for messages in dialogues()])
    write_rows("preferences.jsonl", preferences())


def open_pretrained(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def reply_log_probs(model, tokenizer, messages, ending="{}<eot>"):
    """Each reply's tokens, scored by themselves after the prompt that `transformers` makes for that turn."""
    values = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
            reply = tokenizer(ending.format(message["content"]), add_special_tokens=False).input_ids
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            values.append(logits.log_softmax(1)[range(len(reply)), reply])
    return torch.cat(values)


RATE = 0.5
# Plain gradient descent on all the rows, which are scored again after each step.
WHOLE_STEPS = [
    *("optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "scheduler=constant", "~grad_clip"),
    *(f"batch_size={len(ANIMALS)}", "max_duration=1ba", "eval_interval=1ba"),
]


def add_adapters(model, weights=None, rank=8, alpha=16):
    """Put peft's adapters on each linear layer below the head: those in `weights`, or random ones that act."""
    import peft

    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear"), model)
    for name, parameter in trainable(model).items():
        parameter.data = weights[name].clone() if weights else torch.randn_like(parameter) * 0.05
    return model


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def mean_loss(model, tokenizer, all_messages, ending="{}<eot>"):
    return -torch.cat([reply_log_probs(model, tokenizer, messages, ending) for messages in all_messages]).mean()


def descend(model, loss):
    """Take one step of `WHOLE_STEPS`, and return the trained weights."""
    loss.backward()
    torch.optim.SGD(trainable(model).values(), RATE).step()
    model.zero_grad()
    return {name: parameter.detach().clone() for name, parameter in trainable(model).items()}


def pair_log_probs(model, tokenizer, rows):
    """The chosen and the rejected reply's log-probability, of shape (pairs, 2)."""
    sides = [turns(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    return torch.stack([reply_log_probs(model, tokenizer, messages).sum() for messages in sides]).view(-1, 2)


def greedy_reply(model, tokenizer, messages, length, stops=(2, 3)):
    """What `transformers` generates for one dialogue."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=length, do_sample=False, eos_token_id=list(stops))[0].tolist()
    new = tokens[inputs["input_ids"].shape[1] :]
    return tokenizer.decode([token for token in new if token not in stops], skip_special_tokens=True)
