"""A published model's class names determine the labels, and whether its head is used."""

import pytest
import torch
from PIL import Image

from openood_replicas import evaluate, fit_detector

transformers = pytest.importorskip("transformers")
COLORS = {"blue": (0, 0, 230), "green": (0, 230, 0), "red": (230, 0, 0)}


@pytest.fixture
def benchmark(tmp_path):
    generator = torch.Generator().manual_seed(0)
    for split, image_count in (("train", 8), ("test", 10)):
        for name, color in COLORS.items():
            (directory := tmp_path / split / name).mkdir(parents=True)
            for index in range(image_count):
                pixels = torch.randint(25, (16, 16, 3), generator=generator) + torch.tensor(color)
                Image.fromarray(pixels.byte().numpy()).save(directory / f"{index}.png")
    return {"base": tmp_path, "train": "train", "test": "test", "far": {"x": {"demo": "faces"}}}


def save_color_classifier(directory, class_names, output_colors):
    """Save a model whose output `i` is largest for `output_colors[i]`, and return its `arch`."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(class_names))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    images = [Image.new("RGB", (16, 16), COLORS[name]) for name in output_colors]
    with torch.no_grad():
        inputs = processor(images, return_tensors="pt").pixel_values
        centers = model.resnet(inputs).pooler_output.flatten(1)
        model.classifier[1].weight.copy_(centers)
        model.classifier[1].bias.copy_(-centers.square().sum(1) / 2)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"hf:{directory}"


def test_labels_follow_id2label_order(benchmark, tmp_path):
    names = ["red", "blue", "green"]
    options = {"arch": save_color_classifier(tmp_path / "model", names, names), "precision": "fp32"}
    assert evaluate(None, benchmark, head="own", **options).rows[0]["ACC"] == 100
    sets = {"id_train": tmp_path / "train", "id_val": tmp_path / "test"}
    detector = fit_detector(postprocessor="msp", false_alarm_rate=0.1, **sets, **options)
    actual = [detector(tmp_path / "test" / name / "0.png").label for name in COLORS]
    assert actual == list(COLORS)


def test_head_with_unrelated_class_names_is_replaced_by_probe(benchmark, tmp_path):
    arch = save_color_classifier(tmp_path / "model", ["oak", "pine", "birch"], ["red"] * 3)
    assert evaluate(None, benchmark, arch=arch, precision="fp32").rows[0]["ACC"] == 100
