# Does the student survive FP8 in its feed-forward layers? This changes training.
feed_forward:
  enabled: True
  layers:
    layer_name_regex_pattern: ^visual_transformer_blocks\.\d+\.feed_forward|\.ffn\.
  transformer_engine:
    FakeQuant:
      enabled: True
      gemms_struct:
        - gemm: fprop
          tensors: [activation, weight]
          quant_format: FP8E4M3
        - gemm: dgrad
          tensors: [gradient]
          quant_format: FP8E5M2
