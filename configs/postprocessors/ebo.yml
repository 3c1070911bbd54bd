postprocessor:
  name: ebo
  APS_mode: False
  postprocessor_args:
    temperature: 1
