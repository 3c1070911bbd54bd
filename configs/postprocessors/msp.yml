postprocessor:
  name: msp
  APS_mode: False
