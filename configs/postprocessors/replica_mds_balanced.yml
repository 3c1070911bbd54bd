# Hyperparameters come from mds_balanced.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_mds_balanced
