"""The option groups. Each option is declared, validated and described here, once.

The command line's flags, the Python API's keyword arguments and their documentation are generated
from these fields. This module does not import torch, so that `--help` is fast.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..errors import StrictModel
from ..names import DEFAULT_REPLICAS, MAX_REPLICAS
from .option_fields import (
    AS_LIST,
    Assignments,
    Bank,
    Channels,
    ImageSize,
    NamedSets,
    Names,
    OptionFields,
    PathValue,
    PixelLevels,
    create_option,
    replace_description,
    select_options,
)


class MethodOptions(StrictModel, title="method"):
    """The detectors and their hyperparameters."""

    postprocessor: Annotated[list[Any], AS_LIST, Field(min_length=1)] = create_option(
        "NAME",
        "The OOD detectors: built-in ones (see `list`), OpenOOD's, or your own as module:Class. "
        "With replica_ before its name, a detector scores replicas. Python also takes classes, "
        "functions and instances. The default is msp.",
        ["msp"],
    )
    set: Assignments = create_option(
        "NAME.KEY=VALUE",
        "Fix a hyperparameter, as in knn.K=5, or give the values to sweep, as in knn.K_list=[5,9]. "
        "replica_knn.K=5 changes only the replica form. Python also takes a dict.",
        {},
    )
    sweep: bool = create_option(
        None, "Select the other hyperparameters on the validation sets.", True
    )
    config_root: PathValue | None = create_option(
        "DIR", "The directory that holds postprocessors/NAME.yml. The default is ./configs."
    )


class ReplicaOptions(StrictModel, title="replicas, which are augmented copies of an image"):
    """How replicas are drawn and reduced."""

    replicas: Annotated[list[Annotated[int, Field(ge=1, le=MAX_REPLICAS)]], AS_LIST] = (
        create_option(
            "N",
            "How many replicas of each image a replica_ detector scores. Several counts cost no "
            f"more than the largest. The default is {DEFAULT_REPLICAS}.",
            [DEFAULT_REPLICAS],
        )
    )
    reduce: Literal["median", "mean", "features"] | None = create_option(
        None,
        "Take the median or the mean of the replicas' scores, or score their mean features. The "
        "default is median, and features for fusion.",
    )
    augment: Annotated[list[Any], AS_LIST] = create_option(
        "RECIPE",
        "The augmentation that makes replicas: a name from `list`, a YAML file, or in Python a "
        "torchvision transform. Of several, the validation sets select one. The default is the "
        "network's own, or else the benchmark's.",
        [],
    )
    sampling: Literal["stratified", "random"] = create_option(
        None,
        "stratified (the default) spreads an image's replicas evenly over the recipe. random "
        "draws each independently, as the paper does.",
        "stratified",
    )
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = create_option(
        "N", "The random seed of the replicas. The default is 0.", 0
    )
    bank: Bank = create_option(
        None,
        "Fit detectors on the clean training images, or on one replica of each (augmented). The "
        "default, auto, is clean unless replicas fall outside that fit.",
        "auto",
    )


class NetworkOptions(StrictModel, title="network"):
    """The classifier and its preprocessing."""

    network: Any = create_option(None, "The classifier, as an nn.Module.")
    checkpoint: PathValue | None = create_option(
        "FILE", "A file with the classifier's weights.", alias="--ckpt-path"
    )
    root: PathValue | None = create_option(
        "DIR", "A run directory in OpenOOD's layout, with s0/best.ckpt, s1/best.ckpt and so on."
    )
    arch: str | None = create_option(
        "NAME",
        "The architecture, if the checkpoint does not show it: a name from `list`, or your own as "
        "module:factory. timm:NAME, hf:NAME and torchvision:NAME bring published weights.",
    )
    weights: str | None = create_option(
        "KEY", "The state_dict to use, such as model_ema, if the checkpoint holds several."
    )
    input_size: ImageSize | None = create_option(
        "N", "The side of the network's input in pixels, in place of its usual one."
    )
    head: Literal["auto", "own", "probe", "zero-shot"] = create_option(
        None,
        "The network's own last layer, a linear probe that is fitted on the training set, or the "
        "class names' text embeddings for CLIP and SigLIP (zero-shot). The default, auto, is a "
        "probe if the network has no head for these classes.",
        "auto",
    )
    prompt: Names = create_option(
        "TEXT",
        "The texts of a zero-shot head, with {} for the class name. Several are averaged. The "
        "default is 'a photo of a {}.'.",
        ["a photo of a {}."],
    )
    extra_backbone: str | None = create_option(
        "ARCH",
        "A frozen network, such as timm:NAME, whose score fusion adds to the classifier's.",
    )
    cache_key: str | None = create_option(
        "TEXT",
        "Cache the features of a network from your own code under this text. Change it when you "
        "change the code.",
    )
    tvs_pretrained: bool = create_option(None, "Use torchvision's ImageNet weights.", False)
    tvs_version: int = create_option("N", "The version of those weights. The default is 1.", 1)
    wrapper_net: Literal["ASCOODNet"] | None = create_option(
        None, "OpenOOD's wrapper that the weights were trained in."
    )
    temperature: float | None = create_option(
        "T",
        "The temperature of a cosine head. The default is the checkpoint's, or the COD paper's.",
    )
    layers: Names | None = create_option(
        "NAME",
        "The modules whose outputs cod and fusion read beside the feature. Known architectures "
        "need none.",
    )
    mean: Channels | None = create_option(
        "VALUE",
        "The mean of each channel that images are normalized with, for pixels from 0 to 1. The "
        "default is your YAML's, the checkpoint's or the benchmark's.",
    )
    std: Channels | None = create_option("VALUE", "The standard deviation that goes with it.")


class DataOptions(StrictModel, title="data"):
    """The in-distribution data."""

    id_data: Any = create_option(
        "NAME",
        "A benchmark from `list`, a YAML file that describes yours, or in Python a dict with the "
        "same keys. The default is the checkpoint's, or cifar10; with no network, a small demo.",
    )
    id_train: Any = create_option(
        "PATH",
        "In place of a benchmark, the in-distribution (ID) images to fit on. A set is a directory "
        "with a subdirectory for each class, a list file, a CSV file or an npz file. Python also "
        "takes paths, arrays and datasets.",
    )
    id_val: Any = create_option(
        "PATH", "ID images that the network was not trained on, for selecting settings."
    )
    ood_val: Any = create_option("PATH", "OOD images for selecting hyperparameters.")
    data_root: PathValue = create_option(
        "DIR",
        "The directory with the benchmarks' data, in OpenOOD's layout. The default is ./data.",
        Path("data"),
    )
    download: bool = create_option(None, "Download the benchmark's sets that are missing.", False)
    size: ImageSize | None = create_option(
        "N",
        "The resolution of the MedMNIST files, 28 by default. On other data, the size that images "
        "are resized to.",
    )
    pixel_range: PixelLevels | None = create_option(
        "VALUE",
        "The values of black and white in images of more than 8 bits, as in 0 4095. The default "
        "is the range of their type.",
    )
    classes: Annotated[list[Any], AS_LIST] | None = create_option(
        "NAME", "The class names in the order of the network's outputs, if not alphabetical."
    )


class TestSetOptions(StrictModel, title="test sets"):
    """The sets that are scored."""

    id_test: Any = create_option("PATH", "In place of a benchmark, the ID images to measure on.")
    near: NamedSets = create_option("[NAME=]PATH", "OOD test sets that resemble the ID data.", {})
    far: NamedSets = create_option("[NAME=]PATH", "OOD test sets that are unlike the ID data.", {})
    ood: Names | None = create_option("NAME", "Use only these of the OOD test sets.")
    fsood: bool = create_option(
        None, "Count covariate-shifted sets as ID, as in full-spectrum OOD detection.", False
    )


class RuntimeOptions(StrictModel, title="speed"):
    """The device, the precision and the cache."""

    device: str | None = create_option(
        "NAME", "cpu, cuda, cuda:N or mps. The default is the fastest one available."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = create_option(
        None,
        "The number type that the network runs in. The default, auto, is the device's fastest one "
        "that passes a check against fp32. int8 is for a CPU, with the openvino extra.",
        "auto",
    )
    batch_size: Annotated[int, Field(ge=1, le=10**6)] | None = create_option(
        "N", "The maximum number of images in a forward pass. The default suits the device."
    )
    num_workers: Annotated[int, Field(ge=0, le=1024)] | None = create_option(
        "N", "The number of processes that decode images. The default is one for each core."
    )
    compile: bool = create_option(
        None, "Run the network through torch.compile. That takes about a minute to start.", False
    )
    cache_dir: PathValue | None = create_option(
        "DIR",
        "The directory of the feature cache. The default is $OPENOOD_REPLICAS_CACHE, or your user "
        "cache directory.",
    )
    cache: bool = create_option(None, "Keep features between runs.", True)


class EvaluationOptions(StrictModel, title="evaluation"):
    """What only `eval` takes."""

    features: Any = create_option(
        "DIR",
        "Arrays in place of the network and the images: a directory, such as `extract` writes, or "
        'in Python a dict such as {"train": {"features": x, "labels": y}, "test": x_test, '
        '"far/svhn": x_svhn}.',
    )
    grid: Assignments = create_option(
        "KEY=V1,V2",
        "Give a row for each combination of these values of augment, reduce, sampling, bank and "
        "seed, as in reduce=median,mean. Python also takes a dict of lists.",
        {},
    )
    engine: Literal["native", "openood"] = create_option(
        None, "native (the default) is this package's runner, openood is the Evaluator.", "native"
    )
    details: bool = create_option(
        None, "Keep the scores and images that `report` draws, beside the JSON results.", False
    )


class CalibrationOptions(StrictModel, title="detector"):
    """What only `fit` takes."""

    false_alarm_rate: Annotated[float, Field(ge=1e-9, le=0.5)] = create_option(
        "RATE", "The fraction of known images that may be flagged. The default is 0.05.", 0.05
    )
    calibration: Any = create_option("PATH", "Held-out ID images that set the threshold.")
    ood_train: Any = create_option(
        "PATH", "Known-bad images to learn from, or the CSV file of marks from a score page."
    )
    group: Any = create_option(
        "PATTERN|CSV",
        r"Keep each slide or patient in one split: a regular expression such as 'slide\d+' that "
        "finds the group in each path, or a CSV file of image and group.",
    )
    no_classes: bool = create_option(
        None, "Ignore the subdirectories, and score images by distance alone.", False
    )
    pictures: bool = create_option(
        None, "Keep thumbnails and names of training images in the detector.", True
    )
    early_stop: bool = create_option(
        None, "Draw replicas only while a verdict is uncertain.", False
    )
    allow_chance: bool = create_option(None, "Continue if the accuracy is at chance.", False)


OPTION_GROUPS: tuple[type[StrictModel], ...] = (
    CalibrationOptions,
    MethodOptions,
    ReplicaOptions,
    NetworkOptions,
    DataOptions,
    TestSetOptions,
    RuntimeOptions,
    EvaluationOptions,
)


def get_options(*names: str) -> OptionFields:
    """Return the fields `names`, whichever groups they are in."""
    fields = select_options(*OPTION_GROUPS)
    return {name: fields[name] for name in names}


_SHARED_GROUPS = ReplicaOptions, NetworkOptions, DataOptions, RuntimeOptions
EVAL_OPTIONS = select_options(MethodOptions, *_SHARED_GROUPS, TestSetOptions, EvaluationOptions)
EXTRACT_OPTIONS = select_options(
    *_SHARED_GROUPS, TestSetOptions, exclude=("replicas", "reduce", "extra_backbone")
)
FIT_OPTIONS = select_options(CalibrationOptions, MethodOptions, *_SHARED_GROUPS)
FIT_OPTIONS |= replace_description(
    MethodOptions,
    "postprocessor",
    "One built-in detector from `list`. The default is replica_fusion, or replica_knn for images "
    "without classes. With the default backbone and detector, an image has 2 replicas.",
)
PROBE_OPTIONS = select_options(
    NetworkOptions,
    DataOptions,
    RuntimeOptions,
    exclude=(
        "network",
        "root",
        "arch",
        "head",
        "tvs_pretrained",
        "tvs_version",
        "wrapper_net",
        "prompt",
        "extra_backbone",
    ),
) | get_options("augment")
AUDIT_OPTIONS = get_options("no_classes", "arch", "input_size", "pixel_range") | select_options(
    RuntimeOptions, exclude=("precision", "compile")
)
