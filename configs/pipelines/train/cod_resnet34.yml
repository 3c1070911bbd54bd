# The COD paper's recipe. Add --dataset.name cifar100 or svhn for its other data sets.
dataset: {name: cifar10, train: {batch_size: 128}}
network: {name: resnet34_32x32_cosine}
optimizer: {num_epochs: 200, lr: 0.1, weight_decay: 0.0005, nesterov: False, schedule: step}
