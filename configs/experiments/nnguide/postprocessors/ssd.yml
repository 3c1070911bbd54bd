# As in NNGuide's code, which the replica paper builds on.
postprocessor:
  name: ssd
  APS_mode: False
  postprocessor_args:
    alpha: 0.01
