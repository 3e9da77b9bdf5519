"""From what a visitor sent to what the model takes, by the classes that `predict` uses. Nothing sent is trusted."""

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
from trainctl.serving.web.uploads import Uploads
from trainctl.utils.errors import InputError

SECOND_TEXT = "second_text"
MAX_TEMPERATURE = 2.0


class RequestParser:
    """Checks the values of the page's form, and encodes them unless that takes a user's own code."""

    def __init__(self, setup: Setup, uploads: Uploads) -> None:
        self._form = setup.form
        self._options = setup.options
        self._uploads = uploads
        if setup.form.outputs.kind == "text":
            self.codec = TextCodec(setup.info.preprocessing)
        elif not setup.form.sends_raw:
            self._preprocessor = bundled_preprocessor(setup.info.preprocessing)
        decode.MAX_PIXELS = MAX_PIXELS  # this process reads no other images

    def sample(self, **values: Any) -> Any:
        """Return what to send to the model, from the form's values by field."""
        raw = {field.name: self._raw(field, values) for field in self._form.fields}
        if self._form.sends_raw:
            return raw
        try:
            return self._preprocessor.encode(**raw)
        except decode.UnreadableImage as error:
            raise InputError(f"Cannot read the image: {error.reason}.") from None

    def _raw(self, field: InputField, values: dict[str, Any]) -> Any:
        if field.kind != "text":
            return self._file(field, values.get(field.name))
        text = _text(values.get(field.name))
        if not field.optional and not text.strip():
            raise InputError("The model needs a text.")
        if not field.pair:
            return text
        second = _text(values.get(SECOND_TEXT))
        if not second.strip():
            raise InputError("The model needs a second text.")
        return join_pair(text, second)

    def prompt(self, text: Any) -> list[int]:
        tokens = self.codec.encode(_text(text))
        if len(tokens) > MAX_PROMPT_TOKENS:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}.")
        return tokens + self.codec.separator

    def generation(self, **settings: Any) -> dict[str, Any]:
        how = load(Generation, settings)
        limits = {"max_new_tokens": self._options.max_new_tokens, "temperature": MAX_TEMPERATURE, "seed": 2**53}
        for name, most in limits.items():
            if not 0 <= (getattr(how, name) or 0) <= most:
                raise InputError(f"'{name}' must be between 0 and {most:,}.")
        return asdict(how)

    def _file(self, field: InputField, value: Any) -> Path | Upload | None:
        if value is None:
            if self._form.sends_raw and not field.optional:
                raise InputError("The model needs a file.")
            return None
        name = value.get("path") if isinstance(value, dict) else None
        if not self._uploads.holds(name):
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


def _text(text: Any) -> str:
    if not isinstance(text, str | None):
        raise InputError("The text must be a string.")
    if len(text or "") > MAX_CHARACTERS:
        raise InputError(f"The text has {len(text or ''):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    return (text or "").encode(errors="replace").decode()
