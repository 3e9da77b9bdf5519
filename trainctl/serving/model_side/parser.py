"""From what a visitor sent to what the model takes, by the classes that `predict` uses. Nothing sent is trusted."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainctl.core.schema import load
from trainctl.data.image import decode
from trainctl.data.text.tokenizer import join_pair
from trainctl.inference.intake import intake_for
from trainctl.serving.messages import Setup
from trainctl.serving.options import MAX_CHARACTERS, MAX_PIXELS, MAX_PROMPT_TOKENS
from trainctl.serving.web.uploads import Uploads
from trainctl.tasks.language_modeling.generation import Codec, Generation
from trainctl.utils.errors import InputError

MAX_TEMPERATURE = 2.0


class RequestParser:
    def __init__(self, setup: Setup, uploads: Uploads) -> None:
        self._form, self._options, self._uploads = setup.form, setup.options, uploads
        if setup.form.kind == "text":
            self.codec = Codec(setup.info.preprocessing)
        else:
            self._intake: Any = intake_for(setup.info)
        decode.MAX_PIXELS = MAX_PIXELS  # this process reads no other images

    def sample(self, image: Any = None, text: Any = None, second_text: Any = None) -> Any:
        raw: dict[str, Any] = {"image": self._file(image), "text": _text(text)}
        if not self._form.optional and "text" in self._form.fields and not raw["text"].strip():
            raise InputError("The model needs a text.")
        if self._intake.settings.get("text_pairs"):
            if not _text(second_text).strip():
                raise InputError("The model needs a second text.")
            raw["text"] = join_pair(raw["text"], _text(second_text))
        try:
            return self._intake.sample(**{field: raw[field] for field in self._form.fields})
        except decode.UnreadableImage as error:
            raise InputError(f"Cannot read the image: {error.reason}.") from None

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

    def _file(self, image: Any) -> Path | None:
        if image is None:
            return None
        if not self._uploads.holds(path := image.get("path") if isinstance(image, dict) else None):
            raise InputError("The page takes uploaded files only.")
        if not Path(str(path)).is_file():
            raise InputError("The image is no longer on the server. Upload it again.")
        return Path(str(path))


def _text(text: Any) -> str:
    if not isinstance(text, str | None):
        raise InputError("The text must be a string.")
    if len(text or "") > MAX_CHARACTERS:
        raise InputError(f"The text has {len(text or ''):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    return (text or "").encode(errors="replace").decode()
