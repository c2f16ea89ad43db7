# Run with debug.recipe=fp8_delayed_scaling. Do scales from earlier steps clip the values of this one?
keep_in_high_precision:
  enabled: True
  layers:
    layer_name_regex_pattern: embeddings|modulation|^out_layer|embedder|^proj_out
  transformer_engine:
    DisableQuantizationLayer:
      enabled: True

attention:
  enabled: True
  layers:
    layer_name_regex_pattern: _attention\.|\.attn[12]\.
  transformer_engine:
    LogFp8TensorStats:
      enabled: True
      tensors: [activation, gradient]
      stats: [underflows%, overflows%, scale_inv_max]

feed_forward:
  enabled: True
  layers:
    layer_name_regex_pattern: feed_forward|\.ffn\.
  transformer_engine:
    DisableQuantizationGEMM:
      enabled: True
      gemms: [wgrad]
    PerTensorScaling:
      enabled: True
      gemms: [dgrad]
      tensors: [gradient]
