# Hyperparameters come from cod_md.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_cod_md
