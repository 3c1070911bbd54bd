postprocessor:
  name: rmds
  APS_mode: False
