"""A linear head for CLIP and SigLIP, whose weights are the text embeddings of the class names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..errors import UserError
from .frozen import FrozenClassifier

_TEXT_BATCH_SIZE = 64


class ImageEncoder(nn.Module):
    """Maps images to unit vectors in the embedding space that they share with texts."""

    def __init__(self, tower: nn.Module, projection: nn.Module) -> None:
        super().__init__()
        self.tower, self.projection = tower, projection

    def forward(self, x: Tensor) -> Tensor:
        return normalize(self.projection(self.tower(x)).float())


def build_zero_shot_classifier(
    tower: Any, class_count: int, projection_size: int | None
) -> FrozenClassifier:
    """Return the classifier on `tower`, without the weights of its projection and its head."""
    width = tower.model.config.hidden_size
    projection = nn.Linear(width, projection_size, bias=False) if projection_size else nn.Identity()
    return FrozenClassifier(ImageEncoder(tower, projection), projection_size or width, class_count)


@torch.no_grad()
def add_text_head(
    tower: nn.Module, model: Any, tokenizer: Any, texts: Sequence[Sequence[str]]
) -> FrozenClassifier:
    """Return a classifier with the logits of `model`, for the mean embedding of each class's texts.

    Args:
        tower: The image tower of `model`, at the input size of the run.
        model: A `CLIPModel` or a `SiglipModel`.
        tokenizer: The tokenizer of `model`.
        texts: For each class, the same number of texts.
    """
    is_clip = model.config.model_type == "clip"
    max_length = model.config.text_config.max_position_embeddings
    # All these models were trained on lower case, but SigLIP 2's tokenizer does not convert to it.
    flat_texts = [text.lower() for class_texts in texts for text in class_texts]
    for text, tokens in zip(flat_texts, tokenizer(flat_texts)["input_ids"], strict=True):
        if len(tokens) > max_length:
            raise UserError(
                f"The --prompt '{text}' has {len(tokens)} tokens, expected at most {max_length}."
            )
    # SigLIP pools the last position, so it needs the padding that it was trained with.
    padding = {"padding": True} if is_clip else {"padding": "max_length", "max_length": max_length}
    input_ids = tokenizer(flat_texts, return_tensors="pt", **padding)["input_ids"]
    batches = input_ids.split(_TEXT_BATCH_SIZE)
    embeddings = torch.cat([model.text_model(input_ids=ids).pooler_output for ids in batches])
    if is_clip:
        embeddings = model.text_projection(embeddings)
    weight = normalize(normalize(embeddings).unflatten(0, (len(texts), -1)).mean(1))

    network = build_zero_shot_classifier(tower, len(texts), weight.shape[1] if is_clip else None)
    bias = torch.zeros(len(texts))
    if is_clip:
        projection = network.get_submodule("backbone.projection")
        projection.load_state_dict(model.visual_projection.state_dict())
    else:
        bias += model.logit_bias
    network.set_head(model.logit_scale.exp() * weight, bias)
    return network
