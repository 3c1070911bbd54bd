postprocessor:
  name: fusion
  APS_mode: False
