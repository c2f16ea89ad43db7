# Where do values grow, vanish or turn to NaN? Logging only: training stays bit-identical.
visual_blocks:
  enabled: True
  layers:
    layer_name_regex_pattern: ^(visual_transformer_)?blocks\.
  transformer_engine:
    LogTensorStats:
      enabled: True
      tensors_struct:
        - tensor: activation
          stats: [mean, std, cur_amax]
        - tensor: gradient
          stats: [l2_norm, cur_amax]
        - tensor: weight
          stats: [l2_norm]
          freq: 10
