# Atlas A3, also sold as 910C.
version: 1
extends: ascend
match:
  chip: Ascend910_93*
triton: true
