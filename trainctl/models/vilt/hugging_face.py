"""A trained ViLT as the classes of `transformers`."""

from typing import Any

from trainctl.core.info import DataInfo
from trainctl.models.hub import transformers
from trainctl.utils.messages import log


def hugging_face_parts(model: Any, class_name: str, head_name: str | None, info: DataInfo) -> list[Any]:
    """Return a model of `transformers` with the same weights and, if one can match the run's, an image processor.

    Args:
        model: A `Vilt` without prompts.
        class_name: The class to build.
        head_name: What that class calls the head, or None if it has none.
        info: The description of the run's data.
    """
    library = transformers()
    config = library.ViltConfig(**model.architecture, tie_word_embeddings=False)
    if model.images_per_sample > 1:
        config.num_images = model.images_per_sample
    if info.classes:
        config.id2label = dict(enumerate(info.classes))
        config.label2id = {name: index for index, name in enumerate(info.classes)}
    converted = getattr(library, class_name)(config)
    converted.base_model.load_state_dict(model.backbone.state_dict() | model.pooler.state_dict(prefix="pooler."))
    if head_name:
        converted.get_submodule(head_name).load_state_dict(model.head.state_dict())

    preprocessing = info.preprocessing
    if not preprocessing.get("keep_aspect"):
        log.warning("The folder has no image processor: that of transformers cannot crop images as this run did.")
        return [converted]
    processor = library.ViltImageProcessor(
        size={"shortest_edge": preprocessing["size"][0]},
        image_mean=preprocessing["mean"],
        image_std=preprocessing["std"],
    )
    return [converted, processor]
