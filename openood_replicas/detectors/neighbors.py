"""Detectors that compare an image with its nearest training images."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import validate_choices, validate_range
from .base import Detector, Hyperparameters, Input, Outputs, sample_indices
from .search import import_faiss, search_inner_products, search_with_faiss

SEARCHES: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "torch": search_inner_products,
    "faiss": search_with_faiss,
    "faiss_approximate": partial(search_with_faiss, approximate=True),
}


def l2_normalize(features: Tensor) -> Tensor:
    """Scale each row of `features` (N, D) to unit length. A zero row stays zero."""
    return F.normalize(features, dim=1, eps=1e-30)


@dataclass
class BankDetector(Detector):
    """The base of detectors that search a bank, which has one row for each training image."""

    K: int = 50
    alpha: float = 1.0  # the fraction of the training images in the bank
    search: str = "torch"
    sweepable = ("K",)
    tolerates_replicas = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("alpha", self.alpha, 0, 1)
        validate_choices("search backend", [self.search], SEARCHES)
        if self.search != "torch":
            import_faiss()

    def compute_bank_rows(self, outputs: Outputs) -> Tensor:
        """Return the bank rows (N, D) for a batch of training images."""
        raise NotImplementedError

    def score_products(self, products: Tensor, outputs: Outputs) -> Tensor:
        """Return the scores (N,), given the K largest inner `products` (N, K) with the bank."""
        raise NotImplementedError

    def select_train_rows(self, train_size: int) -> np.ndarray:
        return sample_indices(train_size, self.alpha)

    @property
    def adapts_k(self) -> bool:
        return self.use_adaptive_defaults and "K" not in self.explicit_keys

    def adapt_hyperparameters(self, hyperparameter_values: Hyperparameters) -> Hyperparameters:
        exceeds_bank = self.adapts_k and hyperparameter_values.get("K", self.K) > self.bank_size
        return (
            hyperparameter_values | {"K": self.bank_size} if exceeds_bank else hyperparameter_values
        )

    def get_validation_error(
        self, hyperparameter_values: Hyperparameters, train_size: int
    ) -> str | None:
        k = hyperparameter_values.get("K", self.K)
        bank_size = len(sample_indices(train_size, hyperparameter_values.get("alpha", self.alpha)))
        if self.adapts_k or (isinstance(k, int) and 1 <= k <= bank_size):
            return None
        return f"K must be from 1 to the bank's {bank_size} images, not {k}"

    def start(self, images: int) -> None:
        self.bank_size, self.row_count, self.class_sizes = images, 0, Counter[int]()

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        rows = self.compute_bank_rows(outputs)
        if not self.row_count:  # preallocated, since concatenation would double the memory
            self.state["bank"] = rows.new_empty(self.bank_size, rows.shape[1])
        self.state["bank"][self.row_count : self.row_count + len(rows)] = rows
        self.row_count += len(rows)
        self.class_sizes.update(labels.tolist())

    def score(self, outputs: Outputs) -> Tensor:
        return self.score_grid(outputs, [{}])[0]

    def score_grid(self, outputs: Outputs, settings: Sequence[Hyperparameters]) -> Tensor:
        k_values = [values.get("K", self.K) for values in settings]
        queries = l2_normalize(outputs.features)
        products = SEARCHES[self.search](queries, self.state["bank"], max(k_values))
        return torch.stack([self.score_products(products[:, :k], outputs) for k in k_values])


@dataclass
class KNN(BankDetector, name="knn"):
    """score = -|u - u_K|^2, with u = f / |f| for the feature f (Sun et al., 2022).

    u_K is the K-th nearest normalized training feature.
    """

    required_inputs = frozenset({Input.FEATURES})

    def adapt_hyperparameters(self, hyperparameter_values: Hyperparameters) -> Hyperparameters:
        """Lower K if the K-th neighbor could lie outside the smallest class."""
        smallest_size = min(self.class_sizes.values())
        if not self.adapts_k or hyperparameter_values.get("K", smallest_size) <= smallest_size // 2:
            return hyperparameter_values
        return hyperparameter_values | {"K": min(self.K, max(1, smallest_size // 10))}

    def compute_bank_rows(self, outputs: Outputs) -> Tensor:
        return l2_normalize(outputs.features)

    def score_products(self, products: Tensor, outputs: Outputs) -> Tensor:
        return 2 * products[:, -1] - 2


@dataclass
class NNGuide(BankDetector, name="nnguide"):
    """score = E * mean of the K largest E_i * cos(f, f_i) (Park et al., 2023).

    f is the feature, E is logsumexp(logits), and i runs over the bank. The bank is a seeded random
    sample of at least 500 training images, whereas OpenOOD takes the start of the list.
    """

    K: int = 100
    alpha: float = 0.01
    required_inputs = frozenset({Input.LOGITS, Input.FEATURES})

    def compute_bank_rows(self, outputs: Outputs) -> Tensor:
        return l2_normalize(outputs.features) * outputs.logits.logsumexp(1, keepdim=True)

    def score_products(self, products: Tensor, outputs: Outputs) -> Tensor:
        return products.mean(1) * outputs.logits.logsumexp(1)
