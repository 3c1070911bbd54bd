postprocessor:
  name: mds
  APS_mode: False
