# A short schedule. Put it after another config, or use it alone for ResNet-18 on CIFAR-10.
preprocessor: {sampling: stratified}
optimizer: {num_epochs: 25, lr: 0.2, weight_decay: 0.0005, nesterov: True, schedule: onecycle}
