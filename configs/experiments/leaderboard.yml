# The standard detectors and their replica forms on the checkpoints of OpenOOD's leaderboard.
each: {data: [cifar10, cifar100, imagenet200, imagenet]}
only: [cifar10]
eval: >-
  --id-data {data}
  --postprocessor replica_msp replica_mls replica_ebo replica_mds replica_rmds replica_knn
submission: CrossEntropy
