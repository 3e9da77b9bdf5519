"""The conversion of form values to model inputs, with the classes that `predict` uses. No value is trusted."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainctl.core.generative import Generation
from trainctl.core.preprocessor import InputField
from trainctl.core.schema import load
from trainctl.data.image import decode
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.data.text.codec import TextCodec
from trainctl.data.text.tokenizer import join_pair
from trainctl.serving.messages import Setup, Upload
from trainctl.serving.options import MAX_CHARACTERS, MAX_PIXELS, MAX_PROMPT_TOKENS
from trainctl.serving.web.chat_window import ChatPrompt, ChatWindow, Exchange
from trainctl.serving.web.uploads import Uploads
from trainctl.serving.web.views import Photo
from trainctl.utils.errors import InputError

SECOND_TEXT = "second_text"
MAX_TEMPERATURE = 2.0
_SHOWN_SIDE = 1024


class RequestParser:
    """A parser that checks the values of the page's form, and encodes them unless that takes a user's own code."""

    def __init__(self, setup: Setup, uploads: Uploads) -> None:
        self._form = setup.form
        self._options = setup.options
        self._uploads = uploads
        self._pixel_ranges = setup.info.preprocessing.get("pixel_ranges", {})
        if setup.form.outputs.kind == "text":
            self.codec = TextCodec(setup.info.preprocessing)
            if self.codec.chats:
                self._window = ChatWindow(self.codec, setup.form.context_length)
        elif not setup.form.sends_raw:
            self._preprocessor = bundled_preprocessor(setup.info.preprocessing)
        decode.MAX_PIXELS = MAX_PIXELS  # this process reads no other images

    def sample(self, **values: Any) -> Any:
        """Return what to send to the model, from the form's values by field."""
        raw = {field.name: self._raw_value(field, values) for field in self._form.fields}
        if self._form.sends_raw:
            return raw
        try:
            return self._preprocessor.encode(**raw)
        except decode.UnreadableImage as error:
            raise InputError(f"Cannot read the image: {error.reason}.") from None

    def photo(self, **values: Any) -> Photo:
        """Return the form's image for a prediction to be drawn on, at a size that suits the page."""
        field = next((field for field in self._form.fields if field.kind == "image"), None)
        upload = self._file(field, values.get(field.name)) if field else None
        if upload is None:
            raise InputError("The model needs an image.")
        source = upload.contents if isinstance(upload, Upload) else upload
        try:
            image = decode.open_image(source, 3, _SHOWN_SIDE, self._pixel_ranges)
            image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
            return Photo(image, decode.upright_size(source))
        except decode.UnreadableImage as error:
            raise InputError(f"Cannot read the image: {error.reason}.") from None

    def _raw_value(self, field: InputField, values: dict[str, Any]) -> Any:
        if field.kind != "text":
            return self._file(field, values.get(field.name))
        text = _checked_text(values.get(field.name))
        if not field.optional and not text.strip():
            raise InputError("The model needs a text.")
        if not field.pair:
            return text
        second = _checked_text(values.get(SECOND_TEXT))
        if not second.strip():
            raise InputError("The model needs a second text.")
        return join_pair(text, second)

    def prompt(self, text: Any) -> list[int]:
        """Return the tokens of a prompt, followed by the codec's separator."""
        tokens = self.codec.encode(_checked_text(text))
        if len(tokens) > MAX_PROMPT_TOKENS:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}.")
        return tokens + self.codec.separator

    def chat(self, message: Any, history: Any, system: Any, max_new_tokens: int) -> ChatPrompt:
        """Return the prompt for the reply to a message, after the earlier exchanges and an optional system prompt."""
        text = _checked_text(message)
        if not text.strip():
            raise InputError("The model needs a message.")
        return self._window.prompt(_checked_text(system), _checked_history(history), text, max_new_tokens)

    def generation(self, **settings: Any) -> dict[str, Any]:
        """Check the form's generation settings against the limits, and return all fields of `Generation`."""
        for name, value in settings.items():
            if not isinstance(value, int | float | None):
                raise InputError(f"'{name}' must be a number.")
        generation = load(Generation, settings)
        limits = {"max_new_tokens": self._options.max_new_tokens, "temperature": MAX_TEMPERATURE, "seed": 2**53}
        for name, limit in limits.items():
            if not 0 <= (getattr(generation, name) or 0) <= limit:
                raise InputError(f"'{name}' must be between 0 and {limit:,}.")
        return asdict(generation)

    def _file(self, field: InputField, value: Any) -> Path | Upload | None:
        """Return an uploaded file's path, or its contents if the model process runs the preprocessor."""
        if value is None:
            if self._form.sends_raw and not field.optional:
                raise InputError("The model needs a file.")
            return None
        name = value.get("path") if isinstance(value, dict) else None
        if not self._uploads.contains(name):
            raise InputError("The page takes uploaded files only.")
        path = Path(str(name))
        if not path.is_file():
            raise InputError(f"The {field.name} is no longer on the server. Upload it again.")
        if not self._form.sends_raw:
            return path
        suffix = next((suffix for suffix in field.suffixes if path.name.lower().endswith(suffix.lower())), None)
        if suffix is None and field.suffixes:
            raise InputError(f"The model takes {' or '.join(field.suffixes)} files.")
        return Upload(suffix or "", path.read_bytes())


def _checked_text(text: Any) -> str:
    """Check a text's type and length, and replace lone surrogates. None gives an empty string."""
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError("The text must be a string.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    return _without_surrogates(text)


def _checked_history(history: Any) -> list[Exchange]:
    """Check that a chat's history is pairs of texts. Only the size of a request limits their length."""
    if history is None:
        return []
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise InputError("The history must be a list of [message, reply] pairs of strings.")
    return [(_without_surrogates(message), _without_surrogates(reply)) for message, reply in history]


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
