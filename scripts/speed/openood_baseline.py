"""OpenOOD's Evaluator with a hand-written loop over replicas. Run by benchmark_speed.py."""

import torch
from baseline_options import PREPROCESSOR, augment_batch, options
from zero_cost_network import ZeroCostNetwork

from openood_replicas import load_classifier, register
from openood_replicas.plugin.importer import find_openood_configs, import_openood

import_openood()  # patches only what OpenOOD needs to import, and to run without CUDA
if options.plugin:
    register()

from openood.evaluation_api import Evaluator  # noqa: E402
from openood.evaluation_api.postprocessor import get_postprocessor  # noqa: E402
from openood.networks import ResNet18_32x32  # noqa: E402
from openood.postprocessors import BasePostprocessor  # noqa: E402


class MedianPostprocessor(BasePostprocessor):
    """The median of the scores that `base` gives to `replica_count` replicas."""

    def __init__(self, base, replica_count):
        self.base, self.replica_count = base, replica_count

    def __getattr__(self, name):
        return getattr(self.base, name)

    def setup(self, *arguments):
        self.base.setup(*arguments)

    def postprocess(self, net, data):
        outputs = [
            self.base.postprocess(net, augment_batch(data)) for _ in range(self.replica_count)
        ]
        predictions, scores = zip(*outputs, strict=True)
        return predictions[0], torch.stack(scores).median(0).values


def load_network():
    """Return the network. Only ResNet-18 uses OpenOOD's class.

    OpenOOD has no MobileNetV2, and its `knn` fails on its DenseNet3.
    """
    if not options.checkpoint:
        return ZeroCostNetwork()
    network = load_classifier(options.checkpoint)
    if network.arch != "resnet18_32x32":
        return network
    openood_network = ResNet18_32x32()
    openood_network.load_state_dict(network.state_dict())
    return openood_network


def main():
    network, config_root = load_network(), str(find_openood_configs())
    for name in options.postprocessor:
        for replica_count in options.replicas:
            postprocessor = None
            if replica_count:
                base = get_postprocessor(config_root, name, "cifar10")
                postprocessor = MedianPostprocessor(base, replica_count)
            Evaluator(
                network.cuda().eval(),
                "cifar10",
                data_root=options.data_root,
                config_root=config_root,
                preprocessor=None if options.size == 32 else PREPROCESSOR,
                postprocessor_name=name,
                postprocessor=postprocessor,
                batch_size=options.batch_size,
            ).eval_ood()


if __name__ == "__main__":
    main()
