# Hyperparameters come from mds_norm.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_mds_norm
