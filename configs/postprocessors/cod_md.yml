postprocessor:
  name: cod_md
  APS_mode: False
  postprocessor_args:
    select_layers: False
