# MobileNetV2 from ImageNet weights, which timm downloads. It keeps ImageNet's normalisation.
mark: imagenet
dataset: {name: pathmnist, train: {batch_size: 64}}
network: {name: mobilenet_v2, pretrained: True, checkpoint: "timm:mobilenetv2_100.ra_in1k"}
preprocessor: {name: tissue}
optimizer: {num_epochs: 20, lr: 0.02, weight_decay: 0.0001, schedule: onecycle}
