# Hyperparameters come from mds.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_mds
