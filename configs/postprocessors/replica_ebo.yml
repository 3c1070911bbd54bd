# Hyperparameters come from ebo.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_ebo
