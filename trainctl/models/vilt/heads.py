"""ViLT with the heads of its fine-tuning tasks. Each takes the arguments of `Vilt`, and loads a published head."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainctl.core.info import DataInfo
from trainctl.data.questions.answers import fold
from trainctl.models.vilt.backbone import Tokens
from trainctl.models.vilt.model import Vilt, classifier
from trainctl.models.vilt.sources import Pretrained
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_UNLIKELY = -10.0  # the first logit of an answer that a trained head has never seen
_FALSE_AND_TRUE = (["false", "true"], ["no", "yes"], ["0", "1"])
_OUTPUT_LAYER = ("3.weight", "3.bias")


class ViltForQuestionAnswering(Vilt):
    """ViLT with a logit for each listed answer."""

    answers: list[str] | None = None
    """The answers, where they are not just the data's: those of a published head, and then the data's new ones."""

    def _build_head(self, num_classes: int | None, pretrained: Pretrained | None, info: DataInfo | None) -> nn.Module:
        if not num_classes:
            raise InputError("This model needs questions with answers, as from data=questions.")
        width = self.architecture["hidden_size"]
        state = _published_classifier(pretrained, width)
        if not (state and pretrained and pretrained.labels and info and info.classes):
            return classifier(width, 2, num_classes)
        known = set(map(fold, pretrained.labels))
        new = [answer for answer in info.classes if fold(answer) not in known]
        self.answers = pretrained.labels + new
        weight, bias = (state[name] for name in _OUTPUT_LAYER)
        if len(bias) != len(pretrained.labels):
            raise InputError(f"'model.pretrained' has {len(bias):,} outputs, but names {len(pretrained.labels):,}.")
        state["3.weight"] = torch.cat([weight, weight.new_zeros(len(new), 2 * width)])
        state["3.bias"] = torch.cat([bias, bias.new_full((len(new),), _UNLIKELY)])
        head = classifier(width, 2, len(self.answers))
        head.load_state_dict(state)
        log.info(f"The model keeps its {len(pretrained.labels):,} answers, and the data adds {len(new):,}.")
        return head


class ViltForVisualReasoning(Vilt):
    """ViLT on a text with two images. It reads the text with each, and classifies the two pooled vectors."""

    images_per_sample = 2
    hugging_face_class = "ViltForImagesAndTextClassification"

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        sentence_ids: Tensor | None = None,
    ) -> Tensor:
        """Classify a batch of texts with two images each.

        Args:
            input_ids: (batch, length) token ids.
            attention_mask: (batch, length), 0 for padding.
            pixel_values: (batch, 2, channels, height, width) images.
            pixel_mask: (batch, 2, height, width), 0 for padding. None means no padding.
            sentence_ids: Not used. The data's batches have them for the consistency.

        Returns:
            (batch, num_classes) logits.
        """
        pooled = []
        for side in range(2):
            mask = None if pixel_mask is None else pixel_mask[:, side]
            image = self.backbone.embed_image(pixel_values[:, side], mask, modality=1 + side)
            text = self.backbone.embed_text(input_ids, attention_mask)
            pooled.append(self.pooler(self.encode_tokens(text, image, first_only=True).states))
        return self.head(torch.cat(pooled, 1))

    def _build_head(self, num_classes: int | None, pretrained: Pretrained | None, info: DataInfo | None) -> nn.Module:
        if not num_classes:
            raise InputError("This model needs labelled sentences about two images, as from data=image_pairs.")
        width = 2 * self.architecture["hidden_size"]
        head = classifier(width, 1, num_classes)
        state = _published_classifier(pretrained, width)
        if state and pretrained and info and info.classes:
            classes = [name.casefold() for name in info.classes]
            published = [name.casefold() for name in pretrained.labels or ()]
            is_binary = classes in _FALSE_AND_TRUE and len(state["3.bias"]) == 2
            if classes != published and not is_binary:
                log.info("The data has other classes than the pretrained head, so its last layer starts at random.")
                state = {name: value for name, value in state.items() if name not in _OUTPUT_LAYER}
            head.load_state_dict(state, strict=False)
        return head


class ViltForRetrieval(Vilt):
    """ViLT with one score for how well a text and an image match."""

    hugging_face_class = "ViltForImageAndTextRetrieval"
    hugging_face_head = "rank_output"

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor, pixel_mask: Tensor | None = None
    ) -> Tensor:
        """Return the (batch, 1) scores of pairs. The inputs are those of `Vilt.forward`."""
        image = self.backbone.embed_image(pixel_values, pixel_mask)
        return self.score(self.backbone.embed_text(input_ids, attention_mask), image)[:, None]

    def score(self, text: Tokens, image: Tokens, padded: bool = True) -> Tensor:
        """Return the (batch,) scores of texts and images that the backbone has embedded.

        `padded=False` promises that no token is padding. The pooler and the head run in fp32, since scores in 16 bits
        would often tie.
        """
        states = self.encode_tokens(text, image, first_only=True, padded=padded).states
        with torch.autocast(states.device.type, enabled=False):
            return self.head(self.pooler(states.float()))[:, 0]

    def _build_head(self, num_classes: int | None, pretrained: Pretrained | None, info: DataInfo | None) -> nn.Module:
        """The score starts as a fine-tuned model's, or else as the logit of "match" in the pre-training head."""
        head = nn.Linear(self.architecture["hidden_size"], 1)
        nn.init.normal_(head.weight, std=0.02)
        nn.init.zeros_(head.bias)
        if pretrained is None:
            return head
        matching = {name: value[1:] for name, value in _under(pretrained.weights, "itm_score.fc.").items()}
        if state := _under(pretrained.weights, "rank_output.") or matching:
            head.load_state_dict(state)
        else:
            log.info("The pretrained model has no head for matching, so the score starts at random.")
        return head


def _published_classifier(pretrained: Pretrained | None, width: int) -> dict[str, Tensor]:
    """Return the weights of the pretrained model's classifier, if it has one whose input is `width` wide."""
    state = _under(pretrained.weights, "classifier.") if pretrained else {}
    return state if "0.weight" in state and state["0.weight"].shape[1] == width else {}


def _under(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
