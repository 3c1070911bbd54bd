"""Vision models of the transformers library. No code from a repository or a file is run."""

import copy
import json
from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..data.preprocessing import Normalization, ResizeCrop
from ..errors import UserError, get_first_line
from ..introspection import get_parameters
from .zero_shot import add_text_head, build_zero_shot_classifier

Record = dict[str, Any]
_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's filter number
# Substrings of the config keys through which transformers would download or import code.
_CODE_KEYS = ("implementation", "auto_map", "quantization", "kernel_config", "kernels", "backbone")


class VisionModel(nn.Module):
    """Maps images to the logits of `model`, or to its pooled features if it has no head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's pooler is rarely trained
            model.pooler = None
        can_interpolate = "interpolate_pos_encoding" in get_parameters(model.forward)
        self.keywords = {"interpolate_pos_encoding": True} if can_interpolate else {}
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(pixel_values=x, **self.keywords)
        for name in ("logits", "pooler_output"):
            if result.get(name) is not None:
                return result[name].flatten(1)
        hidden_state = result["last_hidden_state"]
        if hidden_state.ndim == 4:
            return hidden_state.mean((2, 3))
        return hidden_state[:, 0] if self.has_class_token else hidden_state.mean(1)


def build_transformers_model(
    name: str, num_classes: int | None, input_size: int | None, hub_config: Record | None
) -> tuple[nn.Module, Record]:
    """Return the model `name` and its record. With `hub_config`, its weights are random."""
    from transformers import AutoConfig, PreTrainedConfig

    config: Any
    if hub_config:
        settings = _remove_code_keys(hub_config)
        zero_shot = settings.pop("zero_shot", None)
        config = AutoConfig.for_model(**settings)
        tower = VisionModel(_get_model_class(config)(config).float())
        if zero_shot:
            return build_zero_shot_classifier(tower, **zero_shot), {"hub_config": hub_config}
        return tower, {"hub_config": hub_config}
    if num_classes is not None:
        raise UserError(
            f"hf:{name} takes no --checkpoint. Save your model and its image processor with "
            "save_pretrained, and give --arch hf:DIRECTORY."
        )
    settings = PreTrainedConfig.get_config_dict(name)[0]
    if "model_type" not in settings:
        raise UserError(f"Cannot load hf:{name}: it has no config.json with a `model_type`.")
    if settings.get("quantization_config"):
        raise UserError(f"hf:{name} has a `quantization_config`. Use floating-point weights.")
    config = AutoConfig.for_model(**_remove_code_keys(settings))
    if not _is_classifier(config):
        config = getattr(config, "vision_config", config)  # the image tower of CLIP or SigLIP
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # MAE would mask most patches
    network, record = _load_pretrained(name, config), read_preprocessing(name)
    if input_size and input_size != record["framing"]["image_size"]:
        network = _resize_position_embedding(network, input_size)
    if _is_classifier(config):
        class_names = [str(label) for _, label in sorted(config.id2label.items())]
        if len(class_names) > 1 and not all(label.startswith("LABEL_") for label in class_names):
            record["classes"] = class_names
    hub_config = json.loads(network.model.config.to_json_string(use_diff=False))
    return network, record | {"hub_config": hub_config}


def attach_zero_shot_head(
    tower: nn.Module, record: Record, texts: list[list[str]]
) -> tuple[nn.Module, Record]:
    """Return the image `tower` of CLIP or SigLIP with a head for `texts`, and its new record."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedConfig

    arch, name = record["arch"], record["arch"].removeprefix("hf:")
    config = AutoConfig.for_model(**_remove_code_keys(PreTrainedConfig.get_config_dict(name)[0]))
    if config.model_type not in ("clip", "siglip") or _is_classifier(config):
        raise UserError(f"--head zero-shot needs CLIP or SigLIP with its text tower, got {arch}.")
    model, loading_info = AutoModel.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True
    )
    _check_missing_keys(name, model, loading_info)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a missing file or package
        raise UserError(f"Cannot load the tokenizer of {arch}: {get_first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers' default without files
        raise UserError(f"{arch} has no tokenizer files. Add them with save_pretrained.")
    network = add_text_head(tower, model, tokenizer, texts)
    projection_size = network.feature_size if config.model_type == "clip" else None
    zero_shot = {"class_count": len(texts), "projection_size": projection_size}
    return network, record | {
        "head": "zero-shot",
        "hub_config": record["hub_config"] | {"zero_shot": zero_shot},
        "logit_scale": model.logit_scale.exp().item(),
    }


def _remove_code_keys(settings: Record) -> Record:
    return {
        key: _remove_code_keys(value) if isinstance(value, dict) and "label" not in key else value
        for key, value in settings.items()
        if not any(substring in str(key) for substring in _CODE_KEYS)
    }


def _is_classifier(config: Any) -> bool:
    return "ForImageClassification" in next(iter(config.architectures or ()), "")


def _resize_position_embedding(network: VisionModel, input_size: int) -> VisionModel:
    """Resample with antialiasing, as timm does. transformers' own interpolation has none."""
    config, weights = copy.deepcopy(network.model.config), network.model.state_dict()
    vision_config = getattr(config, "vision_config", config)
    patch_size = getattr(vision_config, "patch_size", None)
    keys = [key for key in weights if "position_embedding" in key]
    if len(keys) != 1 or not isinstance(patch_size, int):
        return network
    old_side, new_side = vision_config.image_size // patch_size, input_size // patch_size
    embedding = weights[keys[0]]
    tokens, grid = embedding.split([embedding.shape[-2] - old_side**2, old_side**2], -2)
    grid = grid.mT.reshape(1, -1, old_side, old_side)
    grid = nn.functional.interpolate(grid, (new_side, new_side), mode="bicubic", antialias=True)
    grid = grid.reshape(*embedding.shape[:-2], -1, new_side**2).mT
    weights[keys[0]] = torch.cat([tokens, grid], -2)
    vision_config.image_size = input_size
    resized = VisionModel(type(network.model)(config).float())
    resized.model.load_state_dict(weights)
    return resized


def _get_model_class(config: Any) -> Any:
    import transformers

    if config.model_type == "timm_wrapper":
        raise UserError("This is a timm model. Name it as --arch timm:hf-hub:OWNER/NAME.")
    if _is_classifier(config):
        model_class = getattr(transformers, config.architectures[0])
    else:
        model_class = transformers.MODEL_MAPPING[type(config)]
    is_composite = any(hasattr(config, key) for key in ("backbone_config", "backbone"))
    if is_composite or "pixel_values" not in get_parameters(model_class.forward):
        raise UserError(f"A {config.model_type} model is not an image classifier or encoder.")
    return model_class


def _load_pretrained(name: str, config: Any) -> VisionModel:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list every weight of a text tower as unused
    try:
        model, loading_info = _get_model_class(config).from_pretrained(
            name, config=config, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    network = VisionModel(model.float())
    _check_missing_keys(name, model, loading_info)
    return network


def _check_missing_keys(name: str, model: nn.Module, loading_info: Record) -> None:
    if missing_keys := sorted(model.state_dict().keys() & set(loading_info["missing_keys"])):
        raise UserError(f"{name} has no weights for '{missing_keys[0]}', which would be random.")


def read_preprocessing(name: str) -> Record:
    """Return the record entries that reproduce the image processor of the model `name`."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
    settings = processor.to_dict()
    resize_crop = _get_resize_crop(name, settings)
    normalization = _get_normalization(settings)
    if not _matches_processor(processor, resize_crop, normalization):
        raise UserError(
            f"hf:{name} is not supported: its image processor's output differs from a resize to "
            f"{resize_crop.pre_size} px, a center crop to {resize_crop.image_size} px and a "
            "normalization of the RGB channels."
        )
    return {"framing": asdict(resize_crop), "normalisation": asdict(normalization)}


def _get_resize_crop(name: str, settings: Record) -> ResizeCrop:
    size = settings.get("size") or {}
    pre_size = image_size = int(size.get("shortest_edge") or size.get("height") or 0)
    if not pre_size:
        raise UserError(f"hf:{name} is not supported: its image processor has no fixed `size`.")
    if settings.get("resample") not in _INTERPOLATIONS:
        raise UserError(
            f"hf:{name} is not supported: its image processor has resample="
            f"{settings.get('resample')}, expected 0 (nearest), 2 (bilinear) or 3 (bicubic)."
        )
    squash = not size.get("shortest_edge")
    if settings.get("crop_pct"):  # ConvNeXt's rule, which ResNet and others share
        squash = image_size >= 384
        pre_size = image_size if squash else int(image_size / settings["crop_pct"])
    elif settings.get("do_center_crop"):
        image_size = settings["crop_size"]["height"]
    if settings["image_processor_type"].startswith("Levit") and not squash:
        pre_size = int(256 / 224 * pre_size)
    return ResizeCrop(pre_size, image_size, _INTERPOLATIONS[settings["resample"]], squash=squash)


def _get_normalization(settings: Record) -> Normalization:
    """Return the mean and std for pixels from 0 to 1."""
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize"):
        mean, std = np.array(settings["image_mean"]), np.array(settings["image_std"])
    if settings.get("include_top"):  # EfficientNet divides by the std a second time
        std = std * settings["image_std"]
    scale = 255 * settings["rescale_factor"] if settings.get("do_rescale") else 255
    return Normalization((mean / scale).tolist(), (std / scale).tolist())


def _matches_processor(
    processor: Any, resize_crop: ResizeCrop, normalization: Normalization
) -> bool:
    """Return whether both give the same input for a noise image, to one gray level on average."""
    height = 3 * resize_crop.pre_size // 2
    noise = np.random.default_rng(0).integers(0, 256, (height, 2 * height, 3), np.uint8)
    image = Image.fromarray(noise)
    expected = processor(image, return_tensors="pt")["pixel_values"]
    pixels = torch.tensor(resize_crop.resize_and_crop(image)).permute(2, 0, 1)
    actual = normalization(pixels[None])
    if actual.shape != expected.shape:
        return False
    tolerance, side = 1 / (255 * max(normalization.std)), resize_crop.image_size
    # For an odd margin, transformers rounds the crop offset down and torchvision to even.
    return any(
        (actual[..., : side - top, : side - left] - expected[..., top:, left:]).abs().mean()
        <= tolerance
        for top, left in product((0, 1), repeat=2)
    )
