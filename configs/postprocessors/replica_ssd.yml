# Hyperparameters come from ssd.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_ssd
