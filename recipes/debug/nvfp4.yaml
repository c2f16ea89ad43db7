# Run with debug.recipe=nvfp4. Which layers lose most in four bits, and would MXFP8 do better there?
keep_in_high_precision:
  enabled: True
  layers:
    layer_name_regex_pattern: embeddings|modulation|^out_layer|embedder|^proj_out
  transformer_engine:
    DisableQuantizationLayer:
      enabled: True

blocks:
  enabled: True
  layers:
    layer_name_regex_pattern: _attention\.|feed_forward|^blocks\.
  transformer_engine:
    LogNvfp4TensorStats:
      enabled: True
      tensors: [activation, weight, gradient]
      stats: [underflows%, mse, scale_inv_min, scale_inv_max, scale_inv_std]
    LogFp8TensorStats:
      enabled: True
      tensors: [activation]
      stats: [mxfp8_underflows%, mxfp8_mse]
