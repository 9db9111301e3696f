// Turns Python's description of a table, or of a set of options, into the kernels' structs.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "csrc_common/table.h"

namespace apex_adapt {

namespace py = pybind11;

// Options arrive as a tuple of numbers, one for each double of the struct.
template <class Struct>
using Fields = std::array<double, sizeof(Struct) / sizeof(double)>;

template <class Struct>
Struct from_fields(const Fields<Struct>& fields) {
  Struct result;
  std::memcpy(&result, fields.data(), sizeof result);
  return result;
}

// Holds on to the Python arrays that its Table points into.
class BoundTable : public Table {
 public:
  using Columns = std::vector<std::pair<int, py::object>>;  // (Dtype, addresses or None)

  BoundTable(const py::buffer& row_lengths, const py::buffer& row_groups, const Columns& given) {
    if (given.size() > kMaxColumns) throw std::invalid_argument("too many columns");
    rows = static_cast<int64_t>(py::len(row_lengths));
    lengths = hold<int64_t>(row_lengths);
    groups = hold<int64_t>(row_groups);
    hold(given, columns);
  }

  // `row_places` has the fields of a RowPlace for each row, one after another.
  void narrow(const py::buffer& row_places, const Columns& given, std::vector<float> group_floors) {
    if (given.size() > kMaxSlots) throw std::invalid_argument("too many columns of scales");
    const py::buffer_info& view = views_.emplace_back(row_places.request());
    if (view.size * view.itemsize != rows * int64_t{sizeof(RowPlace)}) {
      throw std::invalid_argument("there must be one place per row");
    }
    places = static_cast<const RowPlace*>(view.ptr);
    hold(given, scales);
    floors_ = std::move(group_floors);
    floors = floors_.data();
  }

  void check_groups(size_t count) const {
    if (places && floors_.size() != count) throw std::invalid_argument("a floor is missing");
    for (int64_t row = 0; row < rows; ++row) {
      if (static_cast<size_t>(groups[row]) >= count) throw std::out_of_range("no such group");
    }
  }

 private:
  void hold(const Columns& given, Column* into) {
    for (size_t i = 0; i < given.size(); ++i) {
      const auto& [dtype, addresses] = given[i];
      if (addresses.is_none()) continue;
      into[i] = {hold<uint64_t>(addresses), static_cast<Dtype>(dtype)};
    }
  }

  template <class T>
  const T* hold(const py::buffer& array) {
    const py::buffer_info& view = views_.emplace_back(array.request());
    if (view.itemsize != sizeof(T) || view.size != rows) {
      throw std::invalid_argument("a column must hold one 64-bit entry per row");
    }
    return static_cast<const T*>(view.ptr);
  }

  std::vector<py::buffer_info> views_;
  std::vector<float> floors_;
};

inline void bind_table(py::module_& module) {
  py::class_<BoundTable>(module, "Table", py::module_local())
      .def(py::init<const py::buffer&, const py::buffer&, const BoundTable::Columns&>())
      .def("narrow", &BoundTable::narrow);
}

}  // namespace apex_adapt
