import argparse
import json
import re

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import create_config
from torch import nn
from torchvision import models, transforms

from openood_replicas import UserError, fit_detector, load_detector
from openood_replicas.backbones.extractor import FeatureExtractor, find_library_stages
from openood_replicas.backbones.heads import replace_head
from openood_replicas.backbones.inspection import inspect_model
from openood_replicas.backbones.model import get_code_identifier
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.precedence import add_network_layers, resolve_resize_crop
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.networks.base import build_network
from openood_replicas.networks.frozen import join_heads
from openood_replicas.networks.hub import build_hub, check_patches
from openood_replicas.networks.huggingface import read_preprocessing
from openood_replicas.networks.loading import load_network

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
VISION = TINY | {"num_hidden_layers": 4, "image_size": 32, "patch_size": 8}


@pytest.fixture
def save_hf_model(tmp_path):
    """Return a function that saves a tiny model of a class, and returns (--arch, model)."""

    def save_model(class_name, **settings):
        torch.manual_seed(0)
        cls = getattr(transformers, class_name)
        towers = {"vision_config": VISION, "text_config": TINY | {"num_hidden_layers": 1}}
        model = cls(cls.config_class(**(towers if "CLIP" in class_name else VISION), **settings))
        model.eval()
        model.save_pretrained(tmp_path / "model")
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=32)
        processor.save_pretrained(tmp_path / "model")
        return f"hf:{tmp_path / 'model'}", model

    return save_model


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("Dinov2Model", lambda model, x: model(x).pooler_output),
        ("ViTModel", lambda model, x: model(x).last_hidden_state[:, 0]),
        ("CLIPModel", lambda model, x: model.vision_model(x).pooler_output),
        ("ViTForImageClassification", lambda model, x: model.vit(x).last_hidden_state[:, 0]),
    ],
)
@torch.no_grad()
def test_transformers_model_returns_pooled_features(save_hf_model, class_name, expected):
    arch, model = save_hf_model(class_name)
    network, record = build_hub(arch)
    assert ResizeCrop(**record["framing"]) == ResizeCrop(36, 32, "bicubic")
    images = torch.randn(2, 3, 32, 32)
    _, features, *stages = FeatureExtractor(replace_head(network, 32, 3))(images)
    torch.testing.assert_close(features, expected(model, images))
    assert len(stages) == 3 and build_hub(arch, size=16)[0](images[..., :16, :16]).ndim == 2


def test_position_embedding_resampling_matches_timm(save_hf_model):
    arch, model = save_hf_model("Dinov2Model")
    expected = timm.layers.resample_abs_pos_embed(model.embeddings.position_embeddings, [2, 2])
    actual = build_hub(arch, size=16)[0].model.embeddings.position_embeddings
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("hub", ["hf", "timm", "timm_directory"])
@pytest.mark.slow
def test_saved_detector_is_self_contained(hub, save_hf_model, data_root, tmp_path):
    if hub == "hf":
        options = {"arch": save_hf_model("Dinov2Model")[0]}
    elif hub == "timm_directory":
        model = timm.create_model("test_resnet", num_classes=0)
        timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
        options = {"arch": f"timm:local-dir:{tmp_path / 'model'}"}
    else:
        weights = timm.create_model("test_vit", num_classes=3, img_size=16).state_dict()
        (tmp_path / "model").mkdir()
        torch.save(weights, tmp_path / "model/net.pt")
        options = {
            "arch": "timm:test_vit",
            "checkpoint": tmp_path / "model/net.pt",
            "head": "probe",
        }
    options |= {"input_size": 16, "data_root": data_root, "precision": "fp32"}
    detector = fit_detector(postprocessor="cod", false_alarm_rate=0.2, allow_chance=True, **options)
    detector.save(tmp_path / "detector")
    (tmp_path / "model").rename(tmp_path / "gone")
    image = data_root / "images_classic/cifar10/test/0.png"
    assert load_detector(tmp_path / "detector")(image) == detector(image)


def test_stored_config_cannot_name_code_or_files(save_hf_model, tmp_path):
    config = build_hub(save_hf_model("Dinov2Model")[0])[1]["hub_config"]
    network, _ = build_hub("hf:any", 2, None, config | {"attn_implementation": "some/kernel"})
    assert network.model.config._attn_implementation == "sdpa"
    config = {"architecture": f"local-dir:{tmp_path}", "model_args": {}, "fixed_input_size": False}
    with pytest.raises(UserError, match="timm model"):
        build_hub("timm:any", 2, None, config)


@torch.no_grad()
def test_join_heads_matches_distilled_model():
    options = {"img_size": 16, "depth": 1, "num_classes": 4}
    model = timm.create_model("deit_tiny_distilled_patch16_224", **options).eval()
    torch.nn.init.normal_(model.head.bias)
    images, joined = torch.randn(2, 3, 16, 16), join_heads(model)
    logits, features = FeatureExtractor(joined)(images)[:2]
    torch.testing.assert_close([logits, joined.fc(features)], [model(images)] * 2)


def test_squash_resize_matches_timm():
    with torch.device("meta"):
        resize_crop = build_hub("timm:convnext_tiny.fb_in22k_ft_in1k_384", 2)[1]["framing"]
    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(30, 70, 3), dtype="uint8"))
    timm_transform = timm.data.create_transform(
        384, crop_pct=1, crop_mode="squash", interpolation="bicubic"
    )
    assert np.array_equal(
        ResizeCrop(**resize_crop).resize_and_crop(image),
        transforms.Compose(timm_transform.transforms[:2])(image),
    )


def test_timm_stages_and_patch_size():
    with torch.device("meta"):
        vit, cnn = map(timm.create_model, ["vit_tiny_patch16_224", "convnext_atto"])
    assert find_library_stages(vit) == ("blocks.2", "blocks.5", "blocks.8")
    assert find_library_stages(cnn) == ("stages.0", "stages.1", "stages.2")
    with pytest.raises(UserError, match="--input-size 96"):
        check_patches(vit, 100)


@pytest.mark.parametrize(
    ("name", "size", "input_size", "expected"),
    [
        ("pathmnist", None, 112, (112, 112, 28)),
        ("pathmnist", 64, None, (224, 224, 64)),
        ("cifar10", None, None, (224, 224, 32)),
        ("imagenet", None, None, (256, 224, None)),
        ("imagenet", None, 112, (128, 112, None)),
    ],
)
def test_published_resize_crop_follows_benchmark(name, size, input_size, expected):
    record = {"published": True, "framing": {"pre_size": 256, "image_size": 224}}
    benchmark = load_benchmark(name, size=size, only=())
    resize_crop = resolve_resize_crop(
        add_network_layers(create_config(input_size=input_size), record, benchmark),
        record,
        benchmark,
    )
    assert (resize_crop.pre_size, resize_crop.image_size, resize_crop.source_size) == expected


def test_torchvision_weights_load_by_name(run, net, monkeypatch):
    state = models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    network, record = build_hub("torchvision:shufflenet_v2_x0_5@imagenet1k_v1")
    assert record["weights"].endswith(".IMAGENET1K_V1")
    assert torch.equal(network.fc.weight, state["fc.weight"])
    monkeypatch.setattr("openood_replicas.networks.hub.create_network_from_weights", lambda *_: net)
    options = {"arch": "resnet50", "tvs_pretrained": True, "tvs_version": 2, "input_size": 32}
    [provenance] = run(checkpoint=None, ood=["tin"], **options).provenance["runs"]
    assert (
        provenance["weights"] == "ResNet50_Weights.IMAGENET1K_V2"
        and not provenance["preprocessing"]["exif"]
    )


@pytest.mark.openood
@pytest.mark.parametrize("name", ["palm", "ASCOODNet"])
def test_run_directory_loads_openood_wrapper_network(name, run, tmp_path):
    from openood_replicas import register
    from openood_replicas.plugin.workarounds import build_special_network

    register()
    network = build_special_network(name, 10, build_network("resnet18_32x32", 10))
    torch.save(network.state_dict(), tmp_path / "best.ckpt")
    options = {"postprocessor": "mds"} if name == "palm" else {"wrapper_net": name}
    report = run(checkpoint=None, root=tmp_path, ood=["tin"], input_size=8, **options)
    assert report.provenance["runs"][0]["arch"] == "resnet18_32x32"


@pytest.mark.parametrize(
    "class_name", ["DINOv3ViTModel", "DeiTForImageClassification", "BeitForImageClassification"]
)
def test_transformers_model_has_early_stages(class_name, save_hf_model):
    network = build_hub(save_hf_model(class_name)[0])[0]
    stage_names = inspect_model(network, 32, find_library_stages(network)).stage_names
    assert [name.rpartition(".")[2] for name in stage_names] == ["0", "1", "2"]


@torch.no_grad()
def test_clip_classifier_keeps_head_and_class_names(save_hf_model):
    arch, model = save_hf_model("CLIPForImageClassification", id2label={1: "cat", 0: "dog"})
    network, record = load_network(None, arch, 2)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(network(images), model(images).logits)
    assert record["classes"] == ["dog", "cat"]
    assert inspect_model(network, 32).class_names == ("dog", "cat")
    assert inspect_model(build_hub(arch, size=16)[0], 16).class_count == 2
    rebuilt = build_hub(arch, 2, None, record["hub_config"])[0]
    assert rebuilt.state_dict().keys() == network.state_dict().keys()


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_config_ignores_kernel_and_placeholder_labels(save_hf_model, tmp_path):
    arch = save_hf_model("ViTForImageClassification")[0]
    update_config(tmp_path / "model", attn_implementation="a/b", _attn_implementation="a/b")
    network, record = build_hub(arch)
    assert network.model.config._attn_implementation == "sdpa" and "classes" not in record


def test_code_identifier_covers_transformers_config(save_hf_model, tmp_path):
    arch = save_hf_model("ViTModel")[0]
    identifier = get_code_identifier(build_hub(arch)[0], arch)
    assert identifier and get_code_identifier(build_hub(arch)[0], arch) == identifier
    update_config(tmp_path / "model", num_attention_heads=1, head_dim=8)
    assert get_code_identifier(build_hub(arch)[0], arch) not in (None, identifier)


class CustomActivation(nn.ReLU):
    pass


def test_code_identifier_covers_modified_modules():
    arch = "timm:test_vit"
    network = build_hub(arch, 2)[0]
    identifier, block = get_code_identifier(network, arch), network.blocks[0]
    block.attn.scale *= 2
    assert identifier and get_code_identifier(network, arch) not in (None, identifier)
    block.mlp.act.forward = torch.relu
    assert get_code_identifier(network, arch) is None
    block.mlp.act = CustomActivation()
    assert get_code_identifier(network, arch) is None


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("EfficientNet", {"size": SQUARE, "include_top": True}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("ViT", {"size": SQUARE, "do_rescale": False}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
    ],
)
def test_read_preprocessing_matches_processor(family, settings, tmp_path):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    record = read_preprocessing(str(tmp_path))
    image = Image.fromarray(np.random.RandomState(1).randint(256, size=(50, 50, 3), dtype="uint8"))
    pixels = torch.tensor(ResizeCrop(**record["framing"]).resize_and_crop(image)).permute(2, 0, 1)
    actual = Normalization(**record["normalisation"])(pixels[None])
    expected = processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("ViT", {"size": SQUARE, "resample": 1}, "resample=1"),
        ("ViT", {"size": {"height": 32, "width": 48}}, "output differs"),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True}, "output differs"),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}, "output differs"),
        ("Siglip2", {}, "no fixed `size`"),
    ],
)
def test_read_preprocessing_rejects_difference(family, settings, message, tmp_path):
    getattr(transformers, f"{family}ImageProcessor")(**settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        read_preprocessing(str(tmp_path))


def test_read_preprocessing_accepts_odd_crop_margin(tmp_path):
    transformers.CLIPImageProcessor(size={"shortest_edge": 35}, crop_size=32).save_pretrained(
        tmp_path
    )
    assert read_preprocessing(str(tmp_path))["framing"]["pre_size"] == 35


def test_timm_training_flags_set_preprocessing(tmp_path):
    flags = {"model": "test_vit", "img_size": 32, "crop_pct": 0.8, "mean": [0.1], "std": None}
    weights = timm.create_model("test_vit", num_classes=3, img_size=32).state_dict()
    torch.save({"args": argparse.Namespace(**flags), "state_dict": weights}, tmp_path / "best.pth")
    record = load_network(tmp_path / "best.pth", "timm:test_vit", 3)[1]
    assert (record["framing"]["pre_size"], record["framing"]["image_size"]) == (40, 32)
    assert Normalization(**record["normalisation"]) == Normalization(0.1, 0.5)


def test_torchvision_densenet_loads_from_legacy_file(tmp_path, monkeypatch):
    expected = models.DenseNet(2, (1, 1), 4).state_dict()
    legacy_weights = {
        re.sub(r"(denselayer1\.(norm|conv))", r"\1.", key): value
        for key, value in expected.items()
        if "tracked" not in key
    }
    path = tmp_path / "hub/checkpoints" / models.DenseNet121_Weights.DEFAULT.url.split("/")[-1]
    path.parent.mkdir(parents=True)
    torch.save(legacy_weights, path, _use_new_zipfile_serialization=False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(models, "get_model", lambda *_, **__: models.DenseNet(2, (1, 1), 4))
    torch.testing.assert_close(build_hub("torchvision:densenet121")[0].state_dict(), expected)
