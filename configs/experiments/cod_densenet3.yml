# The COD paper's table 2, and with `report` its figures of feature norms.
seeds: 5
each: {data: [cifar10_cod, cifar100_cod, svhn]}
train: ["--config cod_densenet3 --dataset.name {data}"]
eval: --id-data {data} --postprocessor cod cod_norm cod_md mds mds_norm
