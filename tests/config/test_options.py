"""The command line and the Python API offer the same options, generated from one declaration."""

import inspect

import numpy as np
import pytest
from support import create_config

from openood_replicas import UserError, evaluate, fit_detector
from openood_replicas.cli import build_parser
from openood_replicas.cli.parser import read_config
from openood_replicas.config.options import OPTION_GROUPS


def parse_flags(*arguments):
    return build_parser().parse_options(list(arguments))


@pytest.mark.parametrize(
    ("function", "command"), [(evaluate, ["eval"]), (fit_detector, ["fit", "-o", "detector"])]
)
def test_options_match_between_command_and_function(function, command):
    actual = {*parse_flags(*command).option_names, "network"}
    expected = set(inspect.signature(function).parameters)
    assert actual == expected


def test_options_are_declared_once():
    names = [name for group in OPTION_GROUPS for name in group.model_fields]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("flag", ["--near", "--far", "--id-test", "--ood=x", "--fsood"])
def test_fit_rejects_test_set_flags(flag, capsys):
    with pytest.raises(SystemExit):
        parse_flags("fit", "-o", "detector", flag)
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_list_flags_accumulate():
    arguments = "eval --near a --near b=c --ood a --ood b --postprocessor mls --postprocessor ebo"
    config = read_config(parse_flags(*arguments.split()))
    actual = config.near, config.ood, config.postprocessor
    assert actual == ({"a": "a", "b": "c"}, ["a", "b"], ["mls", "ebo"])


def test_flags_equal_python_arguments():
    arguments = "eval --no-sweep --replicas 2 --mean 0.5 --set knn.K=5 --ckpt-path a.ckpt"
    actual = read_config(parse_flags(*arguments.split()))
    expected = create_config(
        sweep=False, replicas=2, mean=np.array([0.5]), set={"knn.K": 5}, checkpoint="a.ckpt"
    )
    assert dict(actual) == dict(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replica": 2}, "option of evaluate: 'replica'. Did you mean 'replicas'"),
        ({"replicas": "2"}, "--replicas must be a whole number, not '2'"),
        ({"batch_size": 0}, "--batch-size must be at least 1, not 0"),
        ({"reduce": "medain"}, "Did you mean 'median'"),
        ({"mean": [0.5, 0.5]}, "--mean must be one number or three"),
        ({"far": np.zeros((2, 8, 8, 3), np.uint8)}, "OOD set in memory needs a name"),
        ({"sweep": "False"}, "--sweep must be true or false"),
        ({"set": "knn.K_list=[1,3]", "postprocessor": "knn", "sweep": False}, "needs a sweep"),
    ],
)
def test_evaluate_names_invalid_option(options, message):
    with pytest.raises(UserError, match=message):
        evaluate(**options)
