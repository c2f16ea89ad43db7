# What would each FP8 recipe lose on this model? Logging only: it needs no debug.recipe.
feed_forward:
  enabled: True
  layers:
    layer_name_regex_pattern: feed_forward|\.ffn\.
  transformer_engine:
    LogFp8TensorStats:
      enabled: True
      tensors: [activation, weight, gradient]
      stats:
        - fp8_current_scaling_underflows%
        - fp8_current_scaling_mse
        - fp8_block_scaling_underflows%
        - fp8_block_scaling_mse
        - mxfp8_underflows%
        - mxfp8_mse
        - mxfp8_mse_columnwise
      start_end_list: [[0, 10], [100, 110]]
