# Plain torch, on whatever device torch has. Its values are also the defaults of every key.
version: 1
backend: reference
match: {}
half_dtype: float16
supports_bfloat16: true
overflow_check: auto
loss_scale:
  init: 65536
  growth_factor: 2
  backoff_factor: 0.5
  window: 2000
  max: 16777216
combine:
  default: false
  alignment: 16
  persistent: false
widen_half_matmul: auto
matmul_multiple: 1
triton: false
strict: false
