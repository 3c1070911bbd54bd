# Hyperparameters come from rmds.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_rmds
