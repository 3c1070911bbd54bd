# The COD paper's recipe. Add --dataset.name cifar100 or svhn for its other data sets.
dataset: {name: cifar10, train: {batch_size: 64}}
network: {name: densenet3_cosine}
optimizer: {num_epochs: 300, lr: 0.1, weight_decay: 0.0001, nesterov: False, schedule: step}
