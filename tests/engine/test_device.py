import pytest
import torch
from torch.backends import cuda, cudnn

from openood_replicas.device import set_cudnn_flags

CUDA = torch.device("cuda")  # the flags need no GPU


def get_precisions():
    return [owner.fp32_precision for owner in (cudnn.conv, cudnn.rnn, cuda.matmul)]


@pytest.fixture(autouse=True)
def restore_flags():
    owners = torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul
    values = [owner.fp32_precision for owner in owners]
    yield
    cudnn.allow_tf32, cuda.matmul.allow_tf32 = True, False
    for owner, value in zip(owners, values, strict=True):
        owner.fp32_precision = value


def test_cudnn_flags_apply_only_inside_block():
    with set_cudnn_flags(CUDA, benchmark=True):
        assert (cudnn.allow_tf32, cudnn.benchmark) == (False, True)
    assert (cudnn.allow_tf32, cudnn.benchmark) == (True, False)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends, "fp32_precision", "tf32"),
        (cudnn, "fp32_precision", "tf32"),
        (cudnn.rnn, "fp32_precision", "ieee"),
        (cuda.matmul, "fp32_precision", "tf32"),
        (cuda.matmul, "allow_tf32", True),
    ],
    ids=["global", "cudnn", "rnn", "matmul", "legacy matmul"],
)
def test_cudnn_flags_disable_tf32_under_any_user_setting(owner, name, value):
    setattr(owner, name, value)
    expected = get_precisions()
    with set_cudnn_flags(CUDA):
        assert "tf32" not in get_precisions()
    assert get_precisions() == expected
