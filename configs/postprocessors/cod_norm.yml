postprocessor:
  name: cod_norm
  APS_mode: False
