postprocessor:
  name: cod
  APS_mode: False
  postprocessor_args:
    select_layers: False
