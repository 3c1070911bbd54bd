"""Each detector against a covariance NumPy transcription, and against pytorch-ood."""

import numpy as np
import pytest
import torch
from detector_fitting import fit_on_outputs, solve_head_weight
from pytorch_ood import detector as peer
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from support import create_blobs

from openood_replicas.detectors.base import DETECTORS, Outputs

TRAIN, LABELS = create_blobs(300)
TEST = Outputs.from_batches([create_blobs(20, 1)[0], create_blobs(20, 2, outliers=True)[0]])
Y, WEIGHT = LABELS.numpy(), solve_head_weight(TRAIN).numpy()
LOGITS, FEATURES, *STAGES = (tensor.double().numpy() for tensor in TEST.tensors)
BANK_LOGITS, BANK, *BANK_STAGES = (tensor.double().numpy() for tensor in TRAIN.tensors)


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def compute_distance(test, train, labels):
    means = np.stack([train[labels == c].mean(0) for c in np.unique(labels)])
    precision = np.linalg.pinv(np.cov((train - means[labels]).T, bias=True))
    offsets = test[:, None] - means
    return np.einsum("nci,ij,ncj->nc", offsets, precision, offsets).min(1)


def compute_nnguide():
    guided = l2_normalize(BANK) * logsumexp(BANK_LOGITS, axis=1)[:, None]
    return np.sort(l2_normalize(FEATURES) @ guided.T)[:, -100:].mean(1) * logsumexp(LOGITS, axis=1)


def compute_ssd():
    mean, std = l2_normalize(BANK).mean(0), l2_normalize(BANK).std(0)
    return -compute_distance(
        (l2_normalize(FEATURES) - mean) / std, (l2_normalize(BANK) - mean) / std, 0 * Y
    )


def compute_distance_product():
    blocks = zip([*STAGES, l2_normalize(FEATURES)], [*BANK_STAGES, l2_normalize(BANK)], strict=True)
    return np.prod([compute_distance(test, train, Y) for test, train in blocks], axis=0)


def compute_fdbd(center):
    scores = []
    for logits, feature in zip(LOGITS, FEATURES, strict=True):
        p = logits.argmax()
        distances = [
            abs(logits[p] - logits[c]) / np.linalg.norm(WEIGHT[p] - WEIGHT[c])
            for c in range(len(logits))
            if c != p
        ]
        scores.append(sum(distances) / np.linalg.norm(feature - center))
    return np.array(scores)


def compute_nci(alpha):
    projections = (WEIGHT[LOGITS.argmax(1)] * l2_normalize(FEATURES - BANK.mean(0))).sum(1)
    return projections + alpha * np.abs(FEATURES).sum(1)


FORMULAS = {
    "fdbd": lambda: compute_fdbd(BANK.mean(0)),
    "nci": lambda: compute_nci(0.0001),
    "msp": lambda: softmax(LOGITS, axis=1).max(1),
    "mcm": lambda: softmax(LOGITS, axis=1).max(1),  # at a logit scale of 1
    "mls": lambda: LOGITS.max(1),
    "ebo": lambda: logsumexp(LOGITS, axis=1),
    "knn": lambda: (
        -np.sort(((l2_normalize(FEATURES)[:, None] - l2_normalize(BANK)) ** 2).sum(2))[:, 49]
    ),
    "nnguide": compute_nnguide,
    "mds": lambda: -compute_distance(FEATURES, BANK, Y),
    "mds_norm": lambda: -compute_distance(l2_normalize(FEATURES), l2_normalize(BANK), Y),
    "mds_balanced": lambda: (
        -compute_distance(l2_normalize(FEATURES), l2_normalize(BANK), Y)
    ),  # the classes are equal
    "rmds": lambda: compute_distance(FEATURES, BANK, 0 * Y) - compute_distance(FEATURES, BANK, Y),
    "ssd": compute_ssd,
    "cod": lambda: np.log(np.linalg.norm(FEATURES, axis=1) / compute_distance_product()),
    "cod_md": lambda: -np.log(compute_distance_product()),
    "cod_norm": lambda: np.log(np.linalg.norm(FEATURES, axis=1)),
}


def compute_shrunk_moments(train, labels, minimum):
    """Return the class means and their OAS covariance (Chen et al., 2010, equation 23)."""
    means = np.stack([train[labels == c].mean(0) for c in np.unique(labels)])
    covariance = np.cov((train - means[labels]).T, bias=True)
    p, n, trace, squares = (
        len(covariance),
        len(train) - len(means),
        covariance.trace(),
        (covariance**2).sum(),
    )
    oas = ((1 - 2 / p) * squares + trace**2) / ((n + 1 - 2 / p) * (squares - trace**2 / p))
    ratio = np.clip(oas, minimum, 1)
    return means, (1 - ratio) * covariance + ratio * trace / p * np.eye(p)


def compute_shrunk_distance(test, train, minimum):
    means, covariance = compute_shrunk_moments(train, Y, minimum)
    return cdist(test, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2


def compute_fusion():
    def compute_terms(logits, features, stages):
        rows = np.stack([BANK[c == Y].mean(0) for c in range(4)]) - BANK.mean(0)
        blocks = zip(
            [*stages, l2_normalize(features)], [*BANK_STAGES, l2_normalize(BANK)], strict=True
        )
        distances = np.prod(
            [compute_shrunk_distance(test, train, 0.1) for test, train in blocks], axis=0
        )
        return [
            logsumexp(logits, axis=1),
            (l2_normalize(features - BANK.mean(0)) * l2_normalize(rows)[logits.argmax(1)]).sum(1),
            -np.log(compute_shrunk_distance(l2_normalize(features), l2_normalize(BANK), 0.9)),
            np.log(np.linalg.norm(features, axis=1) / distances),
        ]

    pairs = zip(
        compute_terms(LOGITS, FEATURES, STAGES),
        compute_terms(BANK_LOGITS, BANK, BANK_STAGES),
        strict=True,
    )
    energy, alignment, near, cod = ((x - val.mean()) / val.std(ddof=1) for x, val in pairs)
    return (energy + alignment) / 2 + near / 4 + np.minimum(0, near + 1) + np.minimum(0, cod + 1.5)


FORMULAS["fusion"] = compute_fusion


def compute_scores(name, **arguments):
    detector = DETECTORS[name](**arguments)
    fit_on_outputs(detector, TRAIN, LABELS)
    return detector.score(TEST).double().numpy()


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_matches_formula(name):
    np.testing.assert_allclose(compute_scores(name), FORMULAS[name](), rtol=1e-5, atol=1e-5)


def test_fdbd_and_nci_follow_hyperparameters():
    actual = compute_scores("fdbd", distance_as_normalizer=False)
    np.testing.assert_allclose(actual, compute_fdbd(0), rtol=1e-6)
    np.testing.assert_allclose(compute_scores("nci", alpha=0.1), compute_nci(0.1), rtol=1e-6)


def test_mds_balanced_ignores_class_repetition():
    rows = torch.cat([torch.arange(300), *[torch.arange(0, 300, 4)] * 2])
    detector = DETECTORS["mds_balanced"]()
    fit_on_outputs(detector, Outputs.from_tensors([t[rows] for t in TRAIN.tensors]), LABELS[rows])
    np.testing.assert_allclose(detector.score(TEST), compute_scores("mds_norm"), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("msp", peer.MaxSoftmax), ("mls", peer.MaxLogit), ("ebo", peer.EnergyBased)],
)
def test_logit_detector_matches_negated_pytorch_ood(name, reference):
    expected = -reference(None).predict_logits(TEST.logits).detach()
    np.testing.assert_allclose(compute_scores(name), expected, rtol=1e-5)


def test_knn_matches_squared_pytorch_ood_distance():
    reference = peer.KNN(None).fit_features(TRAIN.features, LABELS).predict_features(TEST.features)
    np.testing.assert_allclose(compute_scores("knn"), -(reference.flatten() ** 2), atol=1e-5)


@pytest.mark.parametrize(("name", "reference"), [("mds", peer.Mahalanobis), ("rmds", peer.RMD)])
def test_gaussian_detector_matches_pytorch_ood_up_to_scale(name, reference):
    expected = reference(None).fit_features(TRAIN.features, LABELS).predict_features(TEST.features)
    assert (
        torch.corrcoef(torch.stack([expected, torch.tensor(compute_scores(name))]))[0, 1] < -0.9999
    )


@pytest.mark.parametrize("minimum", [0.001, 0.95])
def test_shrinkage_is_oas_or_its_minimum(minimum):
    expected = -compute_shrunk_distance(FEATURES, BANK, minimum)
    np.testing.assert_allclose(compute_scores("mds", shrinkage=minimum), expected, rtol=1e-6)


def test_shrunk_rmds_ignores_directions_without_class_differences():
    wide = [torch.cat([x.features, torch.zeros(len(x.logits), 400)], 1) for x in (TRAIN, TEST)]
    detector = fit_on_outputs(
        DETECTORS["rmds"](shrinkage=0.1), Outputs(TRAIN.logits, wide[0]), LABELS
    )
    expected = detector.score(Outputs(TEST.logits, wide[1]))
    wide[1][:, -1] = 50
    torch.testing.assert_close(detector.score(Outputs(TEST.logits, wide[1])), expected)
