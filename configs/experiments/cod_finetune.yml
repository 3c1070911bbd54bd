# The COD paper's table 5: train with a linear head, then fine-tune the last block.
seeds: 5
each: {data: [cifar10_cod, cifar100_cod, svhn]}
train:
  - --config cod_densenet3 --dataset.name {data} --network.name densenet3
  - --config cod_densenet3 cod_finetune --dataset.name {data} --network.checkpoint {checkpoint}
eval: --id-data {data} --postprocessor cod
