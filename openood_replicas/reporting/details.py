"""The arrays that `--details` saves: scores, example images, feature norms and block distances."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..backbones.model import Model
from ..backbones.torch_backbone import TorchBackbone
from ..data.benchmark import Benchmark
from ..detectors.cod import BlockDistances, compute_log_distances
from ..engine.scoring import Candidate
from ..engine.views import DataSources, get_test_set_names, iter_outputs
from ..replicas.sampler import Sampler
from ..results import Result

_EXAMPLE_COUNT = 8
_NORM_SAMPLE_SIZE = 256


def compute_block_distances(
    sets: DataSources, candidates: Iterable[Candidate]
) -> dict[str, np.ndarray]:
    """Return the log distances (images, blocks) of each test set, if a candidate is `cod`."""
    cod = next((c.detector for c in candidates if isinstance(c.detector, BlockDistances)), None)
    if cod is None:
        return {}
    details = {}
    for name in get_test_set_names(sets):
        batches = iter_outputs(sets[name], lambda views: views.clean, name)
        distances = torch.cat([compute_log_distances(outputs, cod.state) for outputs, _ in batches])
        details[f"blocks/{name}"] = distances.float().cpu().numpy()
    return details


def collect_scores(results: Sequence[Result]) -> dict[str, np.ndarray]:
    """Return the scores of `results` by the key `scores/INDEX/SET`."""
    return {
        f"scores/{index}/{name}": scores.conf
        for index, result in enumerate(results)
        for name, scores in result.sets.items()
    }


def find_selected_sampler(samplers: Iterable[Sampler], results: Sequence[Result]) -> Sampler | None:
    """Return the sampler whose recipe the last replica result used, or None."""
    recipes = [result.settings["recipe"] for result in results if result.replicas]
    return next((s for s in samplers if s.recipe.to_dict() in recipes[-1:]), None)


def collect_details(
    model: Model,
    benchmark: Benchmark,
    sampler: Sampler | None,
    results: Sequence[Result],
    device: torch.device,
) -> dict[str, np.ndarray]:
    """Return the details of one checkpoint. A number in a key is an index into `results`.

    `sampler` is that of the selected replica result. With None, there is no contact sheet.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    test_set, datasets = benchmark.get_split("test"), benchmark.get_datasets().items()
    ood_sets = {name: images for name, images in datasets if name.startswith(("near/", "far/"))}
    details = collect_scores(results)
    # The last result of a detector has its largest replica count.
    for index in {result.base: index for index, result in enumerate(results)}.values():
        sets, examples = results[index].sets, []
        for name, images in ood_sets.items():
            for row in sets[name].conf.argsort()[-_EXAMPLE_COUNT:]:
                examples.append((sets[name].conf[row], images.select_rows(row[None])))
        examples.sort(key=lambda example: -example[0])
        accepted = [image.load_pixels(model.resize_crop) for _, image in examples[:_EXAMPLE_COUNT]]
        rejected = test_set.select_rows(sets["test"].conf.argsort()[:_EXAMPLE_COUNT])
        details[f"accepted/{index}"] = torch.cat(accepted).numpy()
        details[f"rejected/{index}"] = rejected.load_pixels(model.resize_crop).numpy()
    first_image = test_set.select_rows(slice(1)).load_pixels(model.resize_crop)
    if sampler is not None:
        replicas = sampler(first_image, range(_EXAMPLE_COUNT - 1))[:, 0]
        details["replicas"] = torch.cat([first_image, replicas]).numpy()

    backbone = TorchBackbone(model.network, device, "fp32", model.layers)
    backbone(model.normalization(first_image))  # The first call can run extra forward passes.
    with FlopCounterMode(display=False) as counter:
        backbone(model.normalization(first_image))
    details["flops"] = np.array([counter.get_total_flops()])

    if any(result.base.startswith("cod") for result in results):
        id_pixels = test_set.sample(_NORM_SAMPLE_SIZE).load_pixels(model.resize_crop).float()
        samples = (
            s.sample(math.ceil(_NORM_SAMPLE_SIZE / len(ood_sets))) for s in ood_sets.values()
        )
        ood_pixels = torch.cat(
            [sample.load_pixels(model.resize_crop) for sample in samples]
        ).float()
        count = min(len(id_pixels), len(ood_pixels))
        mixtures = (ood_pixels[:count].lerp(id_pixels[:count], step / 10) for step in range(11))
        norms = [backbone(model.normalization(pixels)).features.norm(dim=1) for pixels in mixtures]
        details["mixup_norms"] = torch.stack(norms).cpu().numpy()  # from all OOD to all ID
    return details
