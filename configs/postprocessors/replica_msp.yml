# Hyperparameters come from msp.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_msp
