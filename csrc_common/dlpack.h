// DLPack's C exchange interface, major version 1, through which torch describes a tensor to code
// that has none of its headers. The structs are that interface's ABI.
#pragma once

#include <cstdint>

namespace apex_adapt::dlpack {

enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };

// A dtype of one lane, as `View` holds it.
constexpr uint32_t dtype(Code code, int bits) { return code | bits << 8 | 1 << 16; }

struct View {
  void* data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;  // code, bits and lanes
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Api {
  uint32_t major, minor;
  void *previous, *allocate, *managed_from_python, *managed_to_python;
  int (*view_of)(void* object, View* view);
};

}  // namespace apex_adapt::dlpack
