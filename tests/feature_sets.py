"""Synthetic inputs for `evaluate(features=...)`."""

from support import concatenate_scores, create_blobs

from openood_replicas import evaluate


def create_feature_sets(*keys):
    """Return train, val, test and far/noise, each with the arrays `keys`."""
    blobs = {"train": create_blobs(120), "val": create_blobs(30, 1), "test": create_blobs(40, 2)}
    blobs["far/noise"] = create_blobs(20, 3, outliers=True)
    sets = {}
    for name, (outputs, labels) in blobs.items():
        tensors = {"features": outputs.features, "logits": outputs.logits, "labels": labels}
        sets[name] = {key: tensors[key].numpy() for key in keys}
    return sets


def compute_scores(features, postprocessor="mds"):
    """Return the scores of test and far/noise under the last method of `postprocessor`."""
    return concatenate_scores(evaluate(features=features, postprocessor=postprocessor).runs[0][-1])
