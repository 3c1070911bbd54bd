import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import create_random_pixels
from torchvision import transforms
from torchvision.transforms import v2

from openood_replicas import UserError
from openood_replicas.config.yaml_files import list_builtin_configs
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.precedence import get_network_recipe
from openood_replicas.replicas.draws import Draws, hash_splitmix64
from openood_replicas.replicas.recipe import load_recipe, load_recipes
from openood_replicas.replicas.sampler import SAMPLINGS, ReplicaSpec, Sampler

TRANSFORMS = [
    transforms.Compose([transforms.RandomCrop(19, 4), transforms.ColorJitter(0.4)]),
    v2.Compose([v2.RandomAffine(20), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(
    "source", [*list_builtin_configs("recipes"), *TRANSFORMS], ids=lambda s: str(s)[:20]
)
def test_replica_depends_only_on_seed_content_and_index(source, sampling):
    sampler, pixels = Sampler(load_recipe(source), sampling), create_random_pixels(9, 19)
    original = pixels.clone()
    replicas = sampler(pixels, range(8))
    assert replicas.dtype == torch.uint8 and replicas.shape == (8, *pixels.shape)
    assert torch.equal(pixels, original)
    for image in range(len(pixels)):
        assert torch.equal(sampler(pixels[image, None], [5])[0, 0], replicas[5, image])
    reordered = pixels.flip(0).contiguous(memory_format=torch.channels_last)
    assert torch.equal(sampler(reordered, range(32))[:8].flip(1), replicas)
    reseeded = Sampler(sampler.recipe, sampling, seed=1)(pixels, range(8))
    assert torch.equal(reseeded, replicas) == (source == "identity")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.sampled_from(sorted(list_builtin_configs("recipes"))),
    st.sampled_from(SAMPLINGS),
    st.integers(0, 2**32 - 1),
    st.integers(4, 40),
    st.lists(st.integers(0, 3), min_size=1, max_size=5),
    st.lists(st.integers(0, 1023), min_size=1, max_size=3),
)
def test_replica_does_not_depend_on_batch(recipe, sampling, seed, size, rows, indices):
    sampler, pixels = (
        Sampler(load_recipe(recipe), sampling, seed),
        create_random_pixels(4, size)[rows],
    )
    expected = sampler(pixels[-1:], indices[-1:])
    assert torch.equal(sampler(pixels, indices)[-1, -1], expected[0, 0])


def test_hash_matches_splitmix64():
    assert hash_splitmix64(torch.tensor(0)).item() % 2**64 == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("index", [0, 5])
def test_crop_flip_draws_are_uniform(sampling, index):
    pixels = create_random_pixels(3240, 16) // 2
    pixels[:, 0, 8, 8], pixels[:, 1, 8, 9] = 255, 255
    replicas = Sampler(load_recipe("crop_flip"), sampling)(pixels, [index])[0]
    red, green = replicas[:, :2].flatten(2).argmax(2).unbind(1)
    _, counts = np.unique(2 * red + (green < red), return_counts=True)
    assert len(counts) == 9 * 9 * 2
    assert chisquare(counts).pvalue > 0.001


def test_stratified_draws_cover_every_eighth():
    draws = Draws(
        hash_splitmix64(torch.zeros(8, dtype=torch.long)), torch.arange(8), stratified=True
    )
    for column in (draws.draw_stratified(4) * 8).long().T:
        assert sorted(column.tolist()) == list(range(8))


def test_dihedral_gives_eight_symmetries():
    pixels = create_random_pixels(1)
    replicas = Sampler(load_recipe({"steps": ["dihedral"]}))(pixels, range(8))
    expected = [view.rot90(k, (2, 3)) for view in (pixels, pixels.flip(3)) for k in range(4)]
    assert {r.numpy().tobytes() for r in replicas} == {e.numpy().tobytes() for e in expected}


def test_pixels_step_recolors_count_pixels():
    pixels = create_random_pixels(200, 32)
    replicas = Sampler(load_recipe({"steps": [{"pixels": {"count": 5}}]}))(pixels, [0])[0]
    changed = (replicas != pixels).any(1).sum((1, 2))
    assert changed.max() == 5 and changed.float().mean() > 4.9


@pytest.mark.parametrize(
    "step",
    [
        {"resized_crop": {"min_area": 1}},
        {"rotate": {"degrees": 0}},
        {"stain": {"strength": 0}},
        {"crop": {"padding": 0}},
        {"pixels": {"count": 0}},
    ],
    ids=str,
)
def test_zero_strength_step_is_identity(step):
    pixels = create_random_pixels()
    assert torch.equal(Sampler(load_recipe({"steps": [step]}))(pixels, [3])[0], pixels)


def test_transform_preserves_global_generator():
    state = torch.get_rng_state()
    Sampler(load_recipe(TRANSFORMS[0]))(create_random_pixels(2, 19), [0])
    assert torch.equal(torch.get_rng_state(), state)


def test_strength_sweep_gives_one_recipe_per_value():
    recipes = load_recipes("crop_flip_pixel@pixels.count=0,16")
    assert [r.to_dict()["steps"][2] for r in recipes] == [{"pixels": {"count": n}} for n in (0, 16)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("crop_flp", "Did you mean 'crop_flip'"),
        ({"steps": [{"crop": {"pading": 2}}]}, "Did you mean 'padding'"),
        ({"steps": [{"crop": {"padding": -1}}]}, "crop.padding must be"),
        ({"steps": [{"crop": 4}]}, "name the setting"),
        (transforms.Resize(8), "size it got"),
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]), "Normalize"),
    ],
)
def test_invalid_recipe_raises_user_error(source, message):
    with pytest.raises(UserError, match=message):
        Sampler(load_recipe(source))(create_random_pixels(), [0])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=33))
def test_reducers_match_numpy(values):
    scores = torch.tensor(values, dtype=torch.float64)[:, None]
    assert ReplicaSpec(None, reduce="median").reduce_scores(scores).item() == pytest.approx(
        np.median(values)
    )
    assert ReplicaSpec(None, reduce="mean").reduce_scores(scores).item() == pytest.approx(
        np.mean(values), abs=1e-6
    )


def test_median_propagates_nan():
    assert (
        ReplicaSpec(None, reduce="median")
        .reduce_scores(torch.tensor([[1.0], [torch.nan], [2.0]]))
        .isnan()
        .all()
    )


def test_default_recipe_of_published_network_is_flip():
    published = {"published": True}
    plain = load_benchmark({"num_classes": 2}, only=())
    tissue = load_benchmark({"num_classes": 2, "augment": "tissue"}, only=())
    builtin = load_benchmark("pathmnist", only=())
    assert get_network_recipe(published, plain, 224) == "flip"
    assert get_network_recipe(published, plain, 64) == "crop_flip"
    assert get_network_recipe(published, tissue, 224) == "tissue"
    assert get_network_recipe(published, builtin, 224) == "tissue"
    assert get_network_recipe(published | {"recipe": "crop"}, builtin, 224) == "crop"


@pytest.mark.parametrize("count", [2, 8])
def test_deduplicated_flips_are_the_stratified_replicas(count):
    pixels = torch.randint(256, (5, 3, 6, 6), dtype=torch.uint8)
    spec = ReplicaSpec(Sampler(load_recipe("flip")), count)
    pair = spec.deduplicate_replicas()
    actual = pair.sampler(pixels, range(pair.count)).repeat(count // 2, 1, 1, 1, 1)
    expected = spec.sampler(pixels, range(count))
    assert actual.sort(0).values.equal(expected.sort(0).values)
    assert [pair.sampler.is_clean(index) for index in range(pair.count)] == [True, False]
