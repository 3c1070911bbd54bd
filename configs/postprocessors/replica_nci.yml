# Hyperparameters come from nci.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_nci
