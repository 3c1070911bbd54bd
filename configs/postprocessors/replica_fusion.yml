# Hyperparameters come from fusion.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_fusion
