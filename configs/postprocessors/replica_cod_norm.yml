# Hyperparameters come from cod_norm.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_cod_norm
