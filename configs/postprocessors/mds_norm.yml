postprocessor:
  name: mds_norm
  APS_mode: False
