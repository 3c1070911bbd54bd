"""Zero-shot heads, on tiny random CLIP and SigLIP models."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import create_random_pixels
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from openood_replicas import UserError, evaluate, fit_detector, load_detector

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
WORDS = ["<unk>", "<pad>", "a", "photo", "of", ".", "red", "fox", "cat", "<end>"]
CLASSES = ["n00000001=Cat", "red_fox"]


def save_model(directory, class_name):
    torch.manual_seed(0)
    cls = getattr(transformers, class_name)
    text = {"vocab_size": 10, "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": 9}
    vision = {"image_size": 16, "patch_size": 8}
    model = cls(cls.config_class(text_config=TINY | text, vision_config=TINY | vision)).eval()
    model.logit_scale.data.fill_(3)
    if class_name == "SiglipModel":
        model.logit_bias.data.fill_(-2)
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 9)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    for component in (model, tokenizer, processor):
        component.save_pretrained(directory)
    return model, tokenizer, processor


@pytest.fixture(scope="module", params=["CLIPModel", "SiglipModel"])
def case(request, tmp_path_factory):
    """Return the options of a job, its ID images, and a function for transformers' outputs."""
    root = tmp_path_factory.mktemp("zero_shot")
    model, tokenizer, processor = save_model(root / "model", request.param)
    images = [Image.fromarray(x.permute(1, 2, 0).numpy()) for x in create_random_pixels(28)]
    for index, image in enumerate(images):
        directory = root / ["id/n00000001", "id/red_fox", "ood"][index // 12]
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index:02}.png")

    @torch.no_grad()
    def compute_outputs(prompt):
        texts = [prompt.format(name) for name in ("cat", "red fox")]
        tokens = tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt")
        return model(tokens["input_ids"], **processor(images[:24], return_tensors="pt"))

    options = {"arch": f"hf:{root / 'model'}", "head": "zero-shot", "classes": CLASSES}
    options |= {"precision": "fp32", "device": "cpu"}
    return options, {"id_test": root / "id", "near": root / "ood"}, compute_outputs


def test_zero_shot_scores_match_transformers_for_each_prompt(case):
    options, sets, compute_outputs = case
    for prompt in ("a photo of a {}.", "a {}"):  # the second run reads the cache
        report = evaluate(**options, **sets, prompt=prompt, postprocessor=["mls", "mcm"])
        mls, mcm = (result.sets["test"] for result in report.runs[0])
        outputs = compute_outputs(prompt)
        cosines = outputs.image_embeds @ outputs.text_embeds.T
        np.testing.assert_allclose(mls.conf, outputs.logits_per_image.amax(1), atol=1e-4)
        np.testing.assert_allclose(mcm.conf, cosines.softmax(1).amax(1), atol=1e-5)
        assert report.provenance["runs"][0]["prompts"] == [prompt]
        assert report.provenance["runs"][0]["prompt_classes"] == ["Cat", "red fox"]


def test_zero_shot_detector_loads_with_averaged_prompts(case, tmp_path):
    options, sets, compute_outputs = case
    prompts = ["a photo of a {}.", "a {}"]
    settings = {"postprocessor": "mcm", "allow_chance": True, "false_alarm_rate": 0.2}
    detector = fit_detector(**options, **settings, prompt=prompts, id_val=sets["id_test"])
    detector.save(tmp_path / "detector.safetensors")
    verdicts = load_detector(tmp_path / "detector.safetensors")(sets["id_test"])
    first, second = map(compute_outputs, prompts)
    weight = torch.nn.functional.normalize(first.text_embeds + second.text_embeds)
    expected = (first.image_embeds @ weight.T).softmax(1).amax(1)
    np.testing.assert_allclose([verdict.score for verdict in verdicts], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"head": "auto", "prompt": "a {}"}, "--prompt needs --head zero-shot"),
        ({"prompt": "a photo"}, "for the class name"),
        ({"prompt": "a " * 12 + "{}"}, "expected at most 12"),
        ({"classes": None}, "readable class names, got 'n00000001'"),
        ({"arch": "timm:resnet18"}, "needs CLIP or SigLIP"),
    ],
)
def test_zero_shot_rejects_invalid_options(case, overrides, expected):
    with pytest.raises(UserError, match=expected):
        evaluate(**case[0] | overrides, **case[1])
