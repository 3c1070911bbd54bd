postprocessor:
  name: ssd
  APS_mode: False
