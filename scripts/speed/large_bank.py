"""Fit `knn` on random features of ImageNet's size, and search them."""

import torch

from openood_replicas.detectors.base import Outputs
from openood_replicas.detectors.neighbors import KNN

IMAGE_COUNT, FEATURE_SIZE, QUERY_COUNT, BATCH_SIZE = 1_280_000, 2048, 512, 2000

knn = KNN(K=1)
knn.start(IMAGE_COUNT)
for _ in range(IMAGE_COUNT // BATCH_SIZE):
    outputs = Outputs(torch.empty(BATCH_SIZE, 0), torch.rand(BATCH_SIZE, FEATURE_SIZE))
    knn.partial_fit(outputs, torch.zeros(BATCH_SIZE))
queries = knn.state["bank"][:: IMAGE_COUNT // QUERY_COUNT]
scores = knn.score(Outputs(torch.empty(QUERY_COUNT, 0), queries))
assert scores.abs().max() < 1e-4, "Each query is in the bank, so its distance must be 0."
