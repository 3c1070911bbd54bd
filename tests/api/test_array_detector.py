import pickle

import numpy as np
import pytest
from feature_sets import create_feature_sets
from scipy.special import softmax
from sklearn.base import clone

from openood_replicas import ArrayDetector, UserError, auroc_gain, evaluate, ood_metrics
from openood_replicas.detectors.base import DETECTORS


@pytest.mark.parametrize("name", DETECTORS)
def test_array_detector_matches_evaluate(name):
    sets = create_feature_sets("features", "logits", "labels")
    if DETECTORS[name].needs_linear_head:
        weight = np.linalg.lstsq(sets["train"]["features"], sets["train"]["logits"])[0].T
        sets["head"] = {"weight": weight, "bias": np.zeros(4)}
    detector = clone(ArrayDetector(name))
    detector.fit(**sets["train"], validation=sets["val"], head=sets.get("head"))
    detector = pickle.loads(pickle.dumps(detector))
    actual = detector.score_samples(sets["test"]["features"], logits=sets["test"]["logits"])
    [[result]] = evaluate(features=sets, postprocessor=name, sweep=False).runs
    np.testing.assert_allclose(actual, result.sets["test"].conf, rtol=1e-6)


def test_array_detector_requires_only_inputs_that_it_reads():
    train, _, test, noise = create_feature_sets("features", "logits", "labels").values()
    knn = ArrayDetector("knn").set_params(K=np.int64(1)).fit(**train)
    np.testing.assert_allclose(knn.score_samples(train["features"]), 0, atol=1e-5)
    assert ArrayDetector("mls").score_samples(logits=[[1, 3]]).tolist() == [3]
    fusion = ArrayDetector("fusion").fit(train["features"], train["labels"])
    scores = (fusion.score_samples(arrays["features"]) for arrays in (test, noise))
    assert ood_metrics(*scores)["AUROC"] > 99
    for call, expected in [
        (lambda: ArrayDetector("mds").score_samples(test["features"]), "Call fit first"),
        (lambda: knn.score_samples(test["features"][:, 1:]), "width 11"),
        (lambda: ArrayDetector("nnguide").fit(**train).score_samples(test["features"]), "logits"),
        (lambda: ArrayDetector("knn", k=1).fit(**train), "Did you mean 'K'"),
        (lambda: ArrayDetector("rmds").fit(train["features"]), "at least 2 classes"),
        (lambda: ArrayDetector("ebo").score_samples(logits=softmax(test["logits"], 1)), "softmax"),
    ]:
        with pytest.raises(UserError, match=expected):
            call()


def test_array_metrics_match_report(run):
    report = run(postprocessor="replica_msp", replicas=2, ood=["tin"])
    clean, replicas = ([scores.conf for scores in r.sets.values()] for r in report.runs[0])
    row = report.rows[-1]
    assert ood_metrics(*replicas).items() <= row.items()
    gain = auroc_gain(*replicas, baseline=clean)
    assert list(gain) == pytest.approx([row["AUROC_gain"], *row["AUROC_gain_interval"]])
    with pytest.raises(UserError, match="same images"):
        auroc_gain(*replicas, baseline=clean[::-1])
    with pytest.raises(UserError, match="row 1 is NaN"):
        ood_metrics([1, np.nan], [0])
