# The standard head of the COD paper's table 4 and figure 1. cod_resnet34 gives the cosine one.
seeds: 5
each: {data: [cifar10_cod, cifar100_cod, svhn]}
train: ["--config cod_resnet34 --dataset.name {data} --network.name resnet34_32x32"]
eval: --id-data {data} --postprocessor msp mds cod_norm
