postprocessor:
  name: nnguide
  APS_mode: False
  postprocessor_args:
    K: 100
    alpha: 0.01
