"""A network with a negligible forward pass, so that only host work is timed, as on a fast GPU."""

from torch import nn


class ZeroCostNetwork(nn.Module):
    """Its feature is 512 of a 32 px image's values, the feature size of ResNet-18."""

    def __init__(self, num_classes=10):
        super().__init__()
        self.fc = nn.Linear(512, num_classes)

    def forward(self, images, return_feature=False):
        features = images[:, 1, ::2].flatten(1)
        return (self.fc(features), features) if return_feature else self.fc(features)
