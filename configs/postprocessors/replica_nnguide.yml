# Hyperparameters come from nnguide.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_nnguide
