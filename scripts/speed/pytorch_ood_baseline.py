"""pytorch-ood on features that are extracted once. Run by benchmark_speed.py.

This favors pytorch-ood: its own cache extracts logits and features separately, and the ID images
again for each OOD set. Smaller replica counts reuse the largest one's features. There is no sweep.
"""

import torch
from baseline_options import PREPROCESSOR, augment_batch, options
from PIL import Image
from pytorch_ood import detector
from pytorch_ood.metrics import OODMetrics
from torch.utils.data import DataLoader

from openood_replicas import load_classifier
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.device import choose_device

DEVICE = choose_device()
network = load_classifier(options.checkpoint).to(DEVICE)
DETECTORS = {
    "msp": detector.MaxSoftmax(None),
    "mls": detector.MaxLogit(None),
    "ebo": detector.EnergyBased(None),
    "knn": detector.KNN(None),
    "nnguide": detector.NNGuide(None, network.fc),
    "mds": detector.Mahalanobis(None),
    "rmds": detector.RMD(None),
}


def load_batch(paths):
    return torch.stack([PREPROCESSOR(Image.open(path).convert("RGB")) for path in paths])


def extract_features(images, replica_count):
    """Return (1 + replica_count, images, channels) features. Index 0 is the clean image."""
    batch_features = []
    for batch in DataLoader(images.source, options.batch_size, collate_fn=load_batch):
        views = [batch, *(augment_batch(batch) for _ in range(replica_count))]
        features = [network(view.to(DEVICE), return_feature=True)[1] for view in views]
        batch_features.append(torch.stack(features))
    return torch.cat(batch_features, 1)


def score_views(method, view_features):
    """Return the (views, images) scores of (views, images, channels) features."""
    if hasattr(method, "predict_logits"):
        return torch.stack([method.predict_logits(network.fc(view)) for view in view_features])
    return torch.stack([method.predict_features(view) for view in view_features])


def reduce_scores(view_scores, replica_count):
    """Return the median over `replica_count` replicas, or the clean scores if it is 0."""
    if not replica_count:
        return view_scores[0]
    return view_scores[1 : replica_count + 1].median(0).values


@torch.no_grad()
def main():
    benchmark = load_benchmark("cifar10", options.data_root)
    train = benchmark.get_split("train")
    [bank] = extract_features(train, 0)
    test_sets = [benchmark.test, *benchmark.near.values(), *benchmark.far.values()]
    set_features = [extract_features(images, max(options.replicas)) for images in test_sets]
    for name in options.postprocessor:
        method = DETECTORS[name]
        if hasattr(method, "fit_features"):
            method.fit_features(bank, torch.from_numpy(train.labels).to(DEVICE))
        set_scores = [score_views(method, features) for features in set_features]
        for count in options.replicas:
            id_scores, *ood_set_scores = (reduce_scores(scores, count) for scores in set_scores)
            for ood_scores in ood_set_scores:
                metrics = OODMetrics()
                metrics.update(id_scores, torch.zeros_like(id_scores).long())
                metrics.update(ood_scores, -torch.ones_like(ood_scores).long())
                print(metrics.compute())


if __name__ == "__main__":
    main()
