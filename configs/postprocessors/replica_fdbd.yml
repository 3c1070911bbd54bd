# Hyperparameters come from fdbd.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_fdbd
