"""The tokens of a dialogue and which of them are trained, against `transformers` and masks written by hand."""

from datetime import date
from itertools import groupby
from pathlib import Path

import pytest

from tests.chat.support import TEMPLATES, save_model, turns, write_rows
from trainctl.data import Dialogues, Preferences
from trainctl.data.text.codec import TextCodec
from trainctl.utils.errors import InputError

transformers = pytest.importorskip("transformers", reason="needs the finetune extra")

SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_TOOL = [
    *turns("Sum"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "call_1"},
    {"role": "assistant", "content": "One"},
]
PLAIN_TURNS = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<eot>{% endfor %}"
PLAIN = PLAIN_TURNS + "{% if add_generation_prompt %}[a]{% endif %}"
# As Gemma and Mistral
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
    "{% endif %}{% endfor %}" + PLAIN
)
# As DeepSeek-R1: the prompt opens the reasoning, which is removed from every turn.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content.split('</think>')[-1] | trim }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}[a]<think>{{ '\n' }}{% endif %}"
)
# As Qwen3.5: the reasoning has a key of its own. `PROMPT` is how the generation prompt ends.
KEYED = (
    "{% for m in messages %}[{{ m.role[0] }}]{% if m.role == 'assistant' and loop.last %}<think>{{ m.thinking }}"
    "</think>{% endif %}{{ m.content }}<eot>{% endfor %}{% if add_generation_prompt %}[a]PROMPT{% endif %}"
)


def prepared(template, row, module=Dialogues, **options):
    save_model("tiny", template)
    data = module(train=write_rows("row.jsonl", [row]), tokenizer="./tiny", val_fraction=0, **options)
    data.setup(0)
    return data


def marked(data):
    """The sequences of the first sample, with the trained tokens in braces."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    texts = []
    for ids, trained, _ in data.datasets["train"][0].sequences:
        groups = groupby(zip(ids.tolist(), trained, strict=True), key=lambda pair: pair[1])
        parts = [(is_trained, tokenizer.decode([token for token, _ in pairs])) for is_trained, pairs in groups]
        texts.append("".join(f"{{{text}}}" if is_trained else text for is_trained, text in parts))
    return texts


def trained_as(template, messages, **row):
    return marked(prepared(template, {"messages": messages, **row}))


@pytest.mark.parametrize(
    ("template", "expected", "after_the_end"),
    [
        (
            "chatml",
            "<start>system\nBe kind.<eot>\n<start>user\nHi<eot>\n<start>assistant\n{the é<eot>}\n"
            "<start>user\nthe é<eot>\n<start>assistant\n{Hi<eot>}",
            "\n",
        ),
        ("gemma", "<bos>u:\nHi<eot>a:\n{the é<eot>}u:\nthe é<eot>a:\n{Hi<eot>}", ""),
        ("inst", "<bos>[INST] Hi [/INST]{ the é <eos>}<bos>[INST] the é [/INST]{ Hi <eos>}", ""),
    ],
)
def test_the_tokens_are_the_librarys_and_each_reply_is_trained_with_its_end(template, expected, after_the_end):
    messages = turns("Hi", "the é", "the é", "Hi")
    data = prepared(template, {"messages": messages})
    assert marked(data) == [expected]
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    ids = data.datasets["train"][0].sequences[0].ids.tolist()
    rest = tokenizer(after_the_end, add_special_tokens=False).input_ids
    assert ids + rest == tokenizer.apply_chat_template(messages, return_dict=False)
    codec = TextCodec(data.info.preprocessing)
    prompt = codec.encode_dialogue(messages[:3])
    assert prompt == tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, return_dict=False)
    assert ids[: len(prompt)] == prompt
    assert ids[-1] in codec.stops


def test_the_mask_is_the_one_that_generation_markers_give():
    template = (
        "{% for m in messages %}[{{ m.role[0] }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eot>"
        "{% endgeneration %}{% else %}{{ m.content }}<eot>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[a]{% endif %}"
    )
    messages = [SYSTEM, *turns("Hi", "the cat", "And?", "the hen")]
    (sequence,) = prepared(template, {"messages": messages}).datasets["train"][0].sequences
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    theirs = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert sequence.ids.tolist() == theirs["input_ids"]
    assert sequence.trained.astype(int).tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", "<start>system\nBe brief.<eot>\n<start>user\nHi<eot>\n<start>assistant\n{Yo<eot>}"),
        ("gemma", "<bos>u:\nBe brief.\n\nHi<eot>a:\n{Yo<eot>}"),
        ("none", "<bos>### System:\nBe brief.\n\n### User:\nHi\n\n### Assistant:\n{Yo<eos>}"),
    ],
)
def test_a_system_turn_is_read_and_not_trained(template, expected):
    assert trained_as(template, [SYSTEM, *turns("Hi", "Yo")]) == [expected]


def test_a_template_that_moves_the_system_turn_gives_each_reply_its_own_prompt():
    template = (  # as Mistral 0.3
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] {% if loop.last and "
        "messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}<eos>{% endif %}{% endfor %}"
    )
    assert trained_as(template, [SYSTEM, *turns("A", "B", "C", "D")]) == [
        "[INST] Be brief. A[/INST]{ B<eos>}",
        "[INST] A[/INST] B<eos>[INST] Be brief. C[/INST]{ D<eos>}",
    ]


def test_a_template_with_no_end_token_gets_the_tokenizers():
    template = (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert trained_as(template, turns("Hi", "Yo")) == ["u: Hi\na:{ Yo<eos>}"]


def test_a_token_that_spans_the_start_of_a_reply_is_trained():
    template = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<eot>{% endfor %}"
    template += "{{ 'a: ' if add_generation_prompt }}"
    assert trained_as(template, turns("Hi", "two")) == ["u: Hi<eot>a:{ two<eot>}"]


def test_a_template_that_prints_the_date_trains_on_a_fixed_one_and_predicts_on_today():
    data = prepared("{{ strftime_now('%d %b %Y') }}" + PLAIN, {"messages": turns("Hi", "Yo")})
    assert marked(data) == ["01 Jan 2025[u]Hi<eot>[a]{Yo<eot>}"]
    codec = TextCodec(data.info.preprocessing)
    before = date.today()
    prompt = codec.decode(codec.encode("Hi"))
    assert prompt in {f"{day:%d %b %Y}[u]Hi[a]" for day in (before, date.today())}


def test_a_template_with_tools_gets_them_and_their_calls_as_objects():
    template = (
        "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}[{{ m.role[0] }}]"
        "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.a }}){% endfor %}"
        "{{ m.content }}<eot>{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
    )
    expected = "[add][u]Sum<eot>[a]{add(1)<eot>}[t]1<eot>[a]{One<eot>}"
    assert trained_as(template, WITH_TOOL, tools=[TOOL]) == [expected]


def test_a_template_without_tools_gets_them_as_text():
    assert trained_as(ALTERNATING, [SYSTEM, *WITH_TOOL[:3], *WITH_TOOL[2:]], tools=[TOOL]) == [
        "[u]Be brief.\n\nYou can call these tools:\n"
        '{"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}\n\nSum<eot>'
        '[a]{<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><eot>}'
        "[u]<tool_response>\n1\n</tool_response>\n\n<tool_response>\n1\n</tool_response><eot>[a]{One<eot>}"
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "[a]A<eot>[u]B<eot>[u]C<eot>[a]{D<eot>}[a]{E<eot>}"),
        (ALTERNATING, "[u]<eot>[a]A<eot>[u]B\n\nC<eot>[a]{D\n\nE<eot>}"),
    ],
    ids=["any order", "alternating"],
)
def test_turns_need_not_alternate(template, expected):
    roles = ["assistant", "user", "user", "assistant", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    assert trained_as(template, messages) == [expected]


def test_a_reply_that_is_empty_or_has_weight_0_is_only_context():
    messages = turns("A", "B", "C", " ", "E", "F")
    messages[1]["weight"] = 0
    assert trained_as(PLAIN, messages) == ["[u]A<eot>[a]B<eot>[u]C<eot>[a] <eot>[u]E<eot>[a]{F<eot>}"]


def test_each_reply_keeps_its_reasoning_after_a_history_without_any():
    assert trained_as("thinking", turns("A", "<think>b</think>B", "C", "<think>d</think>D")) == [
        "<start>user\nA<eot><start>assistant\n{<think>b</think>B<eot>}",
        "<start>user\nA<eot><start>assistant\nB<eot><start>user\nC<eot><start>assistant\n{<think>d</think>D<eot>}",
    ]


@pytest.mark.parametrize(
    ("template", "with_reasoning", "without"),
    [
        (PLAIN, "{<think>\nhm\n</think>\n\nYo<eot>}", "{Yo<eot>}"),
        (FORGETFUL, "<think>\n{hm\n</think>\n\nYo<eot>}", "<think>\n{\n</think>\n\nYo<eot>}"),
        (KEYED.replace("PROMPT", ""), "{<think>hm</think>Yo<eot>}", "{<think></think>Yo<eot>}"),
        (KEYED.replace("PROMPT", "<think>"), "<think>{hm</think>Yo<eot>}", "<think>{</think>Yo<eot>}"),
        (KEYED.replace("PROMPT", "<think></think>"), "<think>{hm</think>Yo<eot>}", "<think></think>{Yo<eot>}"),
    ],
    ids=["plain", "forgetful", "keyed", "opened", "closed"],
)
def test_reasoning_is_trained_once_in_the_templates_form(template, with_reasoning, without):
    question, reply = turns("Hi", "Yo")
    tagged = reply | {"content": "<think>\nhm\n</think>\n\nYo"}
    keyed = reply | {"reasoning_content": "hm"}
    for given, expected in ((tagged, with_reasoning), (keyed, with_reasoning), (reply, without)):
        assert trained_as(template, [question, given]) == [f"[u]Hi<eot>[a]{expected}"]


def test_a_row_that_has_been_through_the_template_gets_one_start_and_one_end():
    for prompt in ("<bos>u:\nHi<eot>a:\n", "u:\nHi<eot>a:\n", "Hi"):
        data = prepared("gemma", {"prompt": prompt, "completion": "Yo<eot>\n"})
        assert marked(data) == ["<bos>u:\nHi<eot>a:\n{Yo<eot>}"]


def test_a_cut_reply_gets_no_end_token_and_a_prompt_that_is_left_over_goes():
    row = {"messages": turns("A", "BCD", "E", "F")}
    assert marked(prepared(PLAIN, row, sequence_length=10)) == ["[u]A<eot>[a]{BC}"]
    assert marked(prepared(PLAIN, row, sequence_length=20)) == ["[u]A<eot>[a]{BCD<eot>}"]


@pytest.mark.parametrize("template", [PLAIN, ALTERNATING], ids=["any order", "alternating"])
def test_a_preference_trains_only_where_its_sides_differ(template):
    row = {"chosen": [SYSTEM, *turns("A", "B", "C", "yes")], "rejected": [SYSTEM, *turns("A", "B", "C", "yet")]}
    data = prepared(template, row, Preferences)
    opening = "[s]Be brief.<eot>[u]A" if template == PLAIN else "[u]Be brief.\n\nA"
    assert marked(data) == [f"{opening}<eot>[a]B<eot>[u]C<eot>[a]{{{reply}<eot>}}" for reply in ("yes", "yet")]
    assert [sequence.side for sequence in data.datasets["train"][0].sequences] == [0, 1]


def test_a_file_replaces_the_template_and_an_added_token_is_one_token():
    Path("plain.jinja").write_text(PLAIN)
    data = prepared("chatml", {"messages": turns("A", "<sum>")}, chat_template="plain.jinja", added_tokens=["<sum>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    ids, trained, _ = data.datasets["train"][0].sequences[0]
    assert tokenizer.decode(ids[~trained]) == "[u]A<eot>[a]"
    assert ids[trained].tolist() == [len(tokenizer), tokenizer.convert_tokens_to_ids("<eot>")]


def test_a_template_that_cannot_do_the_job_is_named():
    with pytest.raises(InputError, match="does not write the assistant's turns"):
        prepared("{{ messages[0].content }}", {"messages": turns("A", "B")})
    with pytest.raises(InputError, match=r"row\.jsonl, line 1: The chat template refuses these turns: no system"):
        prepared(TEMPLATES["gemma"], {"messages": [*turns("A"), SYSTEM, *turns("B", "C")]})
