postprocessor:
  name: mds_balanced
  APS_mode: False
  postprocessor_args:
    alpha: 0.01
