dataset: {name: demo, train: {batch_size: 32}}
network: {name: resnet18_32x32, width: 8}
optimizer: {num_epochs: 12, lr: 0.1, schedule: onecycle}
