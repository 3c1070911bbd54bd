postprocessor:
  name: mls
  APS_mode: False
