# The COD paper's ResNet-34 results, which are in its appendix.
seeds: 5
each: {data: [cifar10_cod, cifar100_cod, svhn]}
train: ["--config cod_resnet34 --dataset.name {data}"]
eval: --id-data {data} --postprocessor cod cod_norm cod_md mds mds_norm
