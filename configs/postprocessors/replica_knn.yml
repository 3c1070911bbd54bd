# Hyperparameters come from knn.yml, and replica settings from replica.yml.
postprocessor:
  name: replica_knn
