"""The page of a model that chats: its prompts, its HTTP requests, and what a user sees in headless Chromium."""

import re
import signal
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import trainctl
from tests.chat.support import COMMON, DPO, SFT, open_pretrained, save_model, turns, write_files, write_rows
from tests.inference.samples import predicted
from tests.serving.jobs import ENDLESS, SERVE
from tests.serving.page_client import PageClient, address, printed
from tests.support.commands import cli
from tests.support.processes import Process
from trainctl.data.image import decode
from trainctl.serving.messages import Setup
from trainctl.serving.model_side.handler import ModelHandler
from trainctl.serving.options import ServerOptions
from trainctl.serving.web.parser import RequestParser
from trainctl.utils.errors import InputError

transformers = pytest.importorskip("transformers", reason="needs the finetune extra")

CONTEXT = 256
REPLY_TOKENS = 12
MARKUP = "<img src=x onerror=document.title=1> ![a](http://127.0.0.1:1/a.png) **b** ${1+1}"
FROZEN = ["optimizer.lr=0", f"task.generation.max_new_tokens={REPLY_TOKENS}"]  # so `tiny` is the run's model
GREEDY = (REPLY_TOKENS, 0, 1, 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the model `tiny`, and the run `run` with the same weights."""
    with chdir(folder := tmp_path_factory.mktemp("chat")):
        # With tied embeddings a random model repeats its last token, whatever came before.
        save_model("tiny", max_position_embeddings=CONTEXT, tie_word_embeddings=False)
        write_files()
        cli("fit", *SFT, *FROZEN, "max_duration=1ba", "output_dir=run")
    return folder


@pytest.fixture
def parser_of(monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", decode.MAX_PIXELS)  # `RequestParser` lowers it for its process

    def build(run, **changes):
        trained = trainctl.load(run)
        form = ModelHandler(trained.task, trained.info, trained.device).form
        vars(form).update(changes)
        return RequestParser(Setup(ServerOptions(), "", "run", form, trained.info), None)

    return build


def dialogue(history, message, system=""):
    first = [{"role": "system", "content": system}] if system else []
    return [*first, *turns(*(text for exchange in history for text in exchange), message)]


def their_prompt(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tiny")
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def their_reply(folder, messages, max_new_tokens=REPLY_TOKENS):
    model, tokenizer = open_pretrained(folder / "tiny")
    prompt = their_prompt(folder, messages)
    stops = tokenizer.convert_tokens_to_ids(["<eos>", "<eot>"])
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops)
    return tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


@pytest.mark.parametrize(("wanted", "room"), [(1, 1), (40, 40), (256, CONTEXT // 4)])
def test_the_oldest_exchanges_make_room_for_the_reply_and_the_system_prompt_stays(folder, parser_of, wanted, room):
    parser = parser_of(folder / "run")
    history = [[f"Question {number}", "a" * number] for number in range(9)]
    prompts = [their_prompt(folder, dialogue(history[count:], "Last", "Be brief.")) for count in range(9)]
    left_out = next(count for count, prompt in enumerate(prompts) if len(prompt) + room <= CONTEXT)
    assert 0 < left_out < 8
    length = min(wanted, CONTEXT - len(prompts[left_out]))
    assert parser.chat("Last", history, "Be brief.", wanted) == (prompts[left_out], left_out, length)


def test_a_message_may_fill_the_context_but_for_one_token(folder, parser_of):
    parser = parser_of(folder / "run")
    longest = "a" * (CONTEXT - 1 - len(their_prompt(folder, turns(""))))
    assert parser.chat(longest, [["Hi", "Ho"]], " ", 50) == (their_prompt(folder, turns(longest)), 1, 1)
    with pytest.raises(InputError, match="The message has 256 tokens with the chat template, and the limit is 255"):
        parser.chat(longest + "a", [], "", 50)
    with pytest.raises(InputError, match="The message and the system prompt have"):
        parser.chat(longest, [], "Be brief.", 50)


def test_a_model_without_a_context_limit_gets_the_pages_own(folder, parser_of):
    parser = parser_of(folder / "run", context_length=None)
    assert parser.chat("Hi", [["a", "\ud800"]] * 5000, "", 256)[1:] == (4900, 256)
    assert parser.chat("Hi", [["a", "b" * 1500]] * 3, "", 256).left_out == 1
    with pytest.raises(InputError, match="the limit is 4,096"):
        parser.chat("a" * 4096, [], "", 256)


def test_a_run_on_preferences_chats(folder, parser_of):
    write_files()
    cli("fit", *DPO, f"model.name={folder / 'tiny'}", "max_duration=1ba", "output_dir=run")
    assert parser_of("run").chat("C", [["A", "B"]], "", 8).tokens == their_prompt(folder, turns("A", "B", "C"))


def test_prompts_with_responses_chat_through_a_template_that_has_no_system_turn(parser_of):
    save_model("tiny", template="gemma")
    write_rows("pairs.jsonl", [{"prompt": f"Say {number}", "response": str(number)} for number in range(12)])
    data = ["data.train=pairs.jsonl", "data.sequence_length=32"]
    cli("fit", "+recipe=gpt2_text", "model.name=./tiny", *data, *COMMON, "max_duration=1ba", "output_dir=run")
    prompt = parser_of("run").chat("Again", [["Say 1", "1"]], "Be brief.", 8)
    assert prompt.tokens == their_prompt(Path(), turns("Be brief.\n\nSay 1", "1", "Again"))


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
def test_serve_replies_as_predict_and_transformers_do_and_refuses_bad_requests(folder):
    client = PageClient(printed(Process("serve", folder / "run", "--port", 0))[0], fn_index=0)

    def reply(message, history=(), system=""):
        return client.request(message, list(history), system, *GREEDY)[0]["reply"]

    first = reply("Name the cat")
    assert first == predicted(folder / "run", "--text", "Name the cat")[0]["prediction"]
    history = [("Name the cat", first)]
    second = reply("Again", history)
    assert second == their_reply(folder, dialogue(history, "Again"))
    history.append(("Again", second))
    assert reply("More", history, "Be brief.") == their_reply(folder, dialogue(history, "More", "Be brief."))
    assert reply("Again") == their_reply(folder, turns("Again")) != second

    long = "a" * 215
    answer, note = client.request(long, history, "", *GREEDY)
    room = CONTEXT - len(their_prompt(folder, turns(long)))
    assert 0 < room < REPLY_TOKENS
    assert answer == {"reply": their_reply(folder, turns(long), room), "left_out": 2}
    assert note.endswith("The reply ends at the limit of the model's context.")

    not_pairs = "The history must be a list of [message, reply] pairs of strings."
    for values, reason in (
        ((" ", [], "", *GREEDY), "The model needs a message."),
        (("a" * 20_001, [], "", *GREEDY), "The text has 20,001 characters, and the limit is 20,000."),
        (("Hi", [], ["a"], *GREEDY), "The text must be a string."),
        (("Hi", "ab", "", *GREEDY), not_pairs),
        (("Hi", [["a", None]], "", *GREEDY), not_pairs),
        (("Hi", turns("a", "b"), "", *GREEDY), not_pairs),
        (("Hi", [], "", 1, "a" * 1000, 1, 0), "'temperature' must be a number."),
    ):
        assert client.request(*values) == (None, reason)
    good = {"data": ["Hi", [], "", *GREEDY, "ticket"], "fn_index": 0, "session_hash": "a"}
    for body, status, reason in (
        (["a" * 1000], 400, "must be an object"),
        (good | {"data": "a" * 1000}, 400, "must be an object"),
        (good | {"data": ["Hi"]}, 400, "must have 8 values, not 1"),
        (good | {"data": [*good["data"][:-1], {}]}, 400, "must end with a ticket"),
        (good | {"fn_index": 99}, 400, "'fn_index' must be 0"),
        (good | {"data": ["Hi", [["a", "b" * 256_000]], "", *GREEDY, "ticket"]}, 413, "too long"),
    ):
        response = client.http.post("gradio_api/queue/join", json=body)
        assert response.status_code == status
        assert reason in response.text
        assert len(response.text) < 150


class Visitor:
    """A user of the chat in a tab of Chromium."""

    def __init__(self, tab, url):
        from playwright.sync_api import expect

        self.expect = expect
        self.tab = tab
        self.box = tab.locator("#message textarea")
        self.note = tab.locator("#note")
        self.bubbles = tab.locator("#chat p")
        tab.goto(url)

    def send(self, message):
        self.box.fill(message)
        self.box.press("Enter")

    def ask(self, message):
        """Send a message, and return the whole reply."""
        count = self.bubbles.count()
        self.send(message)
        self.expect(self.bubbles.nth(count + 1)).to_have_attribute("aria-busy", "false")
        return self.bubbles.last.text_content()

    def click(self, name):
        self.tab.get_by_role("button", name=name).click()


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
def test_a_browser_chats_with_a_run_that_is_still_training(folder, tab):
    from playwright.sync_api import expect

    write_files()
    page = ["callback.serve._target_=page_toys.PausableServe", "callback.serve.time_fraction=0.9"]
    run = Process("fit", *SFT, f"model.name={folder / 'tiny'}", *FROZEN, *ENDLESS, *SERVE, *page, "output_dir=run")
    visitor = Visitor(tab, address(run))

    visitor.send(" ")
    first = visitor.ask(MARKUP)
    assert first == their_reply(folder, turns(MARKUP))
    second = visitor.ask("Again")
    assert second == their_reply(folder, turns(MARKUP, first, "Again"))
    assert visitor.bubbles.all_text_contents() == [MARKUP, first, "Again", second]
    assert (tab.title(), tab.locator("#chat p *").count()) == ("trainctl", 0)
    expect(visitor.box).to_have_value("")
    expect(visitor.note).to_have_text(re.compile(r"12 tokens\. Weights of .* ends at the limit of new tokens\.$"))

    other = Visitor(tab.context.browser.new_page(), tab.url)
    assert other.ask("Again") == their_reply(folder, turns("Again")) != second
    assert (other.bubbles.count(), visitor.bubbles.count()) == (2, 4)
    other.tab.close()

    # A refused message goes back to its box, and is no part of the history.
    visitor.send("a" * 300)
    expect(visitor.note).to_contain_text("the limit is 255")
    expect(visitor.box).to_have_value("a" * 300)
    filling = "b" * (CONTEXT - REPLY_TOKENS - len(their_prompt(folder, turns("Again", second, ""))))
    assert visitor.ask(filling) == their_reply(folder, turns("Again", second, filling))
    assert tab.locator("#chat .left-out").all_text_contents() == [MARKUP, first]
    expect(visitor.note).to_contain_text("the model does not see them")

    visitor.click("New chat")
    expect(visitor.bubbles).to_have_count(0)
    expect(visitor.note).to_be_empty()
    visitor.click("System prompt and settings")
    tab.locator("#system textarea").fill("Be brief.")
    assert visitor.ask("Hi") == their_reply(folder, dialogue([], "Hi", "Be brief."))

    # Stop before the first token gives the message back. Until then no other is sent.
    visitor.click("New chat")
    Path("paused").touch()
    visitor.send("Wait")
    run.until(lambda: Path("requests").read_text() == "submitted")
    visitor.send("Next")
    visitor.click("Stop")
    run.until(lambda: Path("requests").read_text() == "submitted cancelled")
    expect(visitor.box).to_have_value("Wait\nNext")
    expect(visitor.bubbles).to_have_count(0)

    # Stop in a reply keeps what was written, and the model then reads that.
    Path("slow").touch()
    Path("paused").unlink()
    visitor.send("Hi")
    expect(visitor.bubbles.last).not_to_be_empty()
    Path("paused").touch()
    visitor.click("Stop")
    expect(visitor.note).to_contain_text(re.compile(r"^Stopped\. \d+ tokens?\."))
    Path("slow").unlink()
    Path("paused").unlink()
    begun = visitor.bubbles.last.text_content()
    assert visitor.ask("Go on") == their_reply(folder, dialogue([("Hi", begun)], "Go on", "Be brief."))

    # No random model writes markup, so the test hands the page such a reply.
    Path("paused").touch()
    with tab.expect_request("**/queue/join*") as sent:
        visitor.send("Draw")
    update = {"ticket": sent.value.post_data_json["data"][-1], "answer": {"reply": MARKUP, "left_out": 0}, "last": True}
    tab.evaluate("(update) => chatPage.receive(update)", update)
    assert (visitor.bubbles.last.text_content(), tab.locator("#chat p *").count()) == (MARKUP, 0)

    tab.route("**/queue/join*", lambda route: route.fulfill(status=503, json={"detail": "Queue is full."}), times=1)
    visitor.send("Busy?")
    expect(visitor.note).to_contain_text("It is busy")
    expect(visitor.box).to_have_value("Busy?")

    tab.set_viewport_size({"width": 320, "height": 640})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 320
    run.send(signal.SIGKILL)
    expect(tab.locator("#run .phase")).to_have_text("disconnected")
    visitor.send("Anyone?")
    expect(visitor.note).to_contain_text("The server did not answer")
    expect(visitor.box).to_have_value("Anyone?")
    assert visitor.bubbles.count() == 6
