# Hyperparameters come from cod.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_cod
