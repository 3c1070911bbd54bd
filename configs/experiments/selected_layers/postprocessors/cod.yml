# Section 5.1 of the COD paper.
postprocessor:
  name: cod
  postprocessor_args:
    select_layers: True
