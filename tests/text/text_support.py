"""Tiny random models and a tokenizer in the hub's layout, and texts for them."""

import torch

LINES = [
    f"the {who} {does} the {what}."
    for who in ("cat", "dog", "cow")
    for does in ("sees", "eats")
    for what in ("hat", "mat")
]
TEXT = "\n".join(LINES * 6) + "\n"
LABELS = "text,label\n" + "".join(f"{line * (1 + n % 3)},{line[4:7]}\n" for n, line in enumerate(LINES * 3))


def save_text_hub(folder):
    """Write `gpt` and `bert`."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(LINES * 2, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<end>")
    size = {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    gpt = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0, **size
    )
    bert = transformers.BertConfig(
        num_hidden_layers=2, hidden_size=16, num_attention_heads=2, intermediate_size=32, **size
    )
    for name, model in (("gpt", transformers.GPT2LMHeadModel(gpt)), ("bert", transformers.BertForMaskedLM(bert))):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
