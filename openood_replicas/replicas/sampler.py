"""Replicas as a pure function of (seed, image content, replica index)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import validate_choices, validate_range
from .draws import Draws, compute_content_hashes, hash_splitmix64
from .recipe import Recipe, StepRecipe

SAMPLINGS = ("stratified", "random")


@dataclass(frozen=True)
class Sampler:
    """Draws the replicas of `recipe`."""

    recipe: Recipe
    sampling: str = "stratified"
    seed: int = 0

    def __post_init__(self) -> None:
        validate_choices("sampling", [self.sampling], SAMPLINGS)
        validate_range("The seed", self.seed, 0, 2**32 - 1, whole=True)

    def to_dict(self) -> dict[str, Any]:
        return {"recipe": self.recipe.to_dict(), "sampling": self.sampling, "seed": self.seed}

    def is_clean(self, index: int) -> bool:
        """Return whether the replica `index` of every image is the image itself."""
        return isinstance(self.recipe, StepRecipe) and not self.recipe.steps

    def __call__(
        self, pixels: Tensor, indices: Sequence[int], content_hashes: Tensor | None = None
    ) -> Tensor:
        """Return the replicas at `indices` of uint8 `pixels`, as (indices, images, 3, H, W).

        `content_hashes` is `compute_content_hashes(pixels)`, if the caller has it already.
        """
        if content_hashes is None:
            content_hashes = compute_content_hashes(pixels)
        keys = hash_splitmix64(content_hashes + self.seed)
        replica_indices = torch.cat([torch.full_like(keys, index) for index in indices])
        draws = Draws(keys.repeat(len(indices)), replica_indices, self.sampling == "stratified")
        pixels = pixels.expand(len(indices), *pixels.shape).flatten(0, 1)
        return self.recipe(pixels, draws).unflatten(0, (len(indices), -1))


class MirrorPair(Sampler):
    """The image and then its mirror. Each two stratified flips are these, in a random order."""

    def is_clean(self, index: int) -> bool:
        return index == 0

    def __call__(
        self, pixels: Tensor, indices: Sequence[int], content_hashes: Tensor | None = None
    ) -> Tensor:
        return torch.stack([pixels.flip(3) if index else pixels for index in indices])


@dataclass(frozen=True)
class ReplicaSpec:
    """The replicas of one result: their sampler, count and reducer, and the bank to fit on."""

    sampler: Sampler
    count: int = 0  # 0 is the clean image
    reduce: str = "median"  # `features` averages the network's outputs before scoring
    bank: str = "clean"  # `augmented` fits on the first replica of each training image
    is_recipe_guessed: bool = False  # neither the user nor the network's record gave the recipe

    @property
    def bank_sampler(self) -> Sampler | None:
        return self.sampler if self.bank == "augmented" else None

    def to_dict(self) -> dict[str, Any]:
        bank = "augmented" if self.bank_sampler else "clean"
        return self.sampler.to_dict() | {"reduce": self.reduce, "bank": bank} if self.count else {}

    def deduplicate_replicas(self) -> ReplicaSpec:
        """Return the spec with the fewest replicas that give the same scores."""
        recipe, is_even = self.sampler.recipe, self.count and self.count % 2 == 0
        is_flip = recipe.to_dict().get("steps") == [{"flip": {}}]
        if is_flip and is_even and self.sampler.sampling == "stratified":
            return replace(self, sampler=MirrorPair(recipe), count=2)
        return self

    def reduce_scores(self, scores: Tensor) -> Tensor:
        """Reduce (replicas, images) `scores`. An even count's median averages the middle two."""
        if self.reduce == "mean":
            return scores.mean(0)
        ordered = scores.sort(0).values
        median = (ordered[(len(scores) - 1) // 2] + ordered[len(scores) // 2]) / 2
        return median.where(~ordered[-1].isnan(), ordered[-1])  # sorting must not hide a NaN
