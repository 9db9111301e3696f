# Atlas A2, also sold as 910B. The environment can make it saturate, so the overflow mode is `auto`.
version: 1
extends: ascend
match:
  chip: Ascend910B[1-9]*
triton: true
