# As in NNGuide's code, which the replica paper builds on.
postprocessor:
  name: knn
  APS_mode: False
  postprocessor_args:
    K: 10
    alpha: 0.01
