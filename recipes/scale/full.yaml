# @package _global_
# Real training on your data. Its root is never cleared.
scale: full
root: data/${name}_full
resume: true
attention: {backend: ATTN_QAT_TRAIN}
validation: {every: 500}
checkpoint: {every: 100}
oracle: {reference: null}
