# Section 5.4 of the COD paper. Put it after the network's own config, and add
# --network.checkpoint with a linear checkpoint.
trainer: {name: finetune}
optimizer: {num_epochs: 20, lr: 0.5, nesterov: False, schedule: step}
