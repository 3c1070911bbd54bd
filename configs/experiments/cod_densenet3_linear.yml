# The standard head of the COD paper's table 4 and figure 1. cod_densenet3 gives the cosine one.
seeds: 5
each: {data: [cifar10_cod, cifar100_cod, svhn]}
train: ["--config cod_densenet3 --dataset.name {data} --network.name densenet3"]
eval: --id-data {data} --postprocessor msp mds cod_norm
