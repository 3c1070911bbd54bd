# Hyperparameters come from mls.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_mls
