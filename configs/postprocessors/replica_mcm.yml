# Hyperparameters come from mcm.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_mcm
