// The passes of an update rule over a table.
#include "csrc_common/channels.h"
#include "csrc_cpu/ops.h"
#include "csrc_cpu/tasks.h"

namespace apex_adapt::cpu {
namespace {

template <class Rule>
class Passes {
 public:
  Passes(const Kernels& kernels, int threads, const Table& table,
         const std::vector<Numbers>& groups, float factor)
      : kernels_(kernels.rules), table_(table), tasks_(table, threads), factor_(factor) {
    require_fit<Rule>(table);
    for (const Numbers& group : groups) {
      groups_.push_back(from_numbers<typename Rule::Options>(group));
    }
  }

  void measure() const {
    std::vector<Sums> parts(tasks_.size());
    tasks_.run([&](size_t task, const Chunk& chunk) {
      const Rule rule = rule_of(tasks_.row(task));
      parts[task] = table_.places ? kernels_.narrow.measure(narrow_chunk(task), rule, factor_)
                                  : kernels_.measure(chunk, rule, factor_);
    });
    size_t task = 0;
    for (int64_t row = 0; row < table_.rows; ++row) {
      const Norm norm = Rule(groups_[table_.groups[row]], {}).norm();
      double totals[kMaxSums] = {};
      for (; task < tasks_.size() && tasks_.row(task) == row; ++task) {
        for (int i = 0; i < Rule::kSums; ++i) {
          totals[i] = norm.merge<double>(totals[i], parts[task].values[i]);
        }
      }
      std::copy_n(totals, Rule::kSums, at<float>(Columns::kSums, row));
    }
  }

  void update() const {
    tasks_.run([&](size_t task, const Chunk& chunk) {
      const Rule rule = rule_of(tasks_.row(task));
      table_.places ? kernels_.narrow.update(narrow_chunk(task), rule, factor_)
                    : kernels_.update(chunk, rule, factor_);
    });
    if constexpr (Rule::kHasScalar) {
      for (int64_t row = 0; row < table_.rows; ++row) {
        *at<float>(Columns::kScalar, row) = rule_of(row).scalar();
      }
    }
  }

  void update_by_channel() const {
    std::vector<Channels<kChunk>> rows;
    int64_t count = 0;
    for (int64_t row = 0; row < table_.rows; ++row) {
      const int64_t width = table_.columns[Columns::kWidths].addresses[row];
      count += rows.emplace_back(Channels<kChunk>{table_.lengths[row], width, {}}).count_pieces();
    }
    std::vector<Sums> pieces(count);
    Sums* next = pieces.data();
    for (auto& row : rows) next = (row.pieces = next) + row.count_pieces();

    tasks_.run([&](size_t task, const Chunk& chunk) {
      const auto& row = rows[tasks_.row(task)];
      if (row.width == 0) return;
      const Rule rule = rule_of(tasks_.row(task));
      row.each_piece(tasks_.index_in_row(task), [&](int64_t piece, int start, int length) {
        row.pieces[piece] = kernels_.measure(chunk.slice(start, length), rule, factor_);
      });
    });
    for (int64_t row = 0; row < table_.rows; ++row) {
      if (rows[row].width == 0) continue;
      const Rule rule = rule_of(row);
      rows[row].decide(rule, rows[row].survey(rule, 0, 1), 0, 1);
    }
    tasks_.run([&](size_t task, const Chunk& chunk) {
      const auto& row = rows[tasks_.row(task)];
      Rule rule = rule_of(tasks_.row(task));
      if (row.width == 0) return kernels_.update(chunk, rule, factor_);
      row.each_piece(tasks_.index_in_row(task), [&](int64_t piece, int start, int length) {
        rule.keep = row.pieces[piece].values[0];
        kernels_.update(chunk.slice(start, length), rule, factor_);
      });
    });
  }

 private:
  using Columns = RuleColumns<Rule>;

  template <class T>
  T* at(int column, int64_t row) const {
    return reinterpret_cast<T*>(table_.columns[column].addresses[row]);
  }

  Rule rule_of(int64_t row) const {
    PerTensor tensor;
    if (table_.columns[kStep].addresses) tensor.step = *at<int32_t>(kStep, row);
    if constexpr (Rule::kSums > 0 && !Rule::kByChannel) {
      std::copy_n(at<float>(Columns::kSums, row), Rule::kSums, tensor.sums.values);
    }
    if constexpr (Rule::kHasScalar) tensor.scalar = *at<float>(Columns::kScalar, row);
    return Rule(groups_[table_.groups[row]], tensor);
  }

  NarrowChunk narrow_chunk(size_t task) const {
    const int64_t row = tasks_.row(task), start = tasks_.index_in_row(task) * kChunk;
    const RowPlace place = table_.places[row];
    const Grouping groups(table_.lengths[row], place.width);
    const uint32_t key = noise::key(place, *at<int32_t>(kStep, row));
    const float floor = table_.floors[table_.groups[row]];
    NarrowChunk chunk{groups, groups.before(start), groups.before(start + kChunk), key, floor, {},
                      {}};
    for (int i = 0; i < kFirstSlot + Rule::kSlots; ++i) {
      if (table_.columns[i].addresses)
        chunk.columns[i] = {at<void>(i, row), table_.columns[i].dtype};
    }
    for (int i = 0; i < Rule::kSlots; ++i) {
      const uint64_t* addresses = table_.scales[i].addresses;
      if (addresses) chunk.scales[i] = reinterpret_cast<float*>(addresses[row]);
    }
    return chunk;
  }

  const RuleKernels<Rule>& kernels_;
  const Table& table_;
  const Tasks tasks_;
  const float factor_;
  std::vector<typename Rule::Options> groups_;
};

// Visits a few rows at a time, so that a second pass finds them in the cache if they can fit.
template <class Visit>
void each_window(const Table& table, int threads, Visit visit) {
  const int64_t enough = int64_t{threads} * 16 * kChunk;
  for (Table rest = table; rest.rows > 0;) {
    Table window = rest;
    window.rows = 0;
    for (int64_t size = 0; size < enough && window.rows < rest.rows;)
      size += window.lengths[window.rows++];
    visit(window);
    rest.drop(window.rows);
  }
}

}  // namespace

void Ops::measure(const std::string& rule, const Table& table, const std::vector<Numbers>& groups,
                  float factor) const {
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (Rule::kSums > 0 && !Rule::kByChannel) {
      Passes<Rule>(kernels_, threads_, table, groups, factor).measure();
    }
  });
}

void Ops::update(const std::string& rule, const Table& table, const std::vector<Numbers>& groups,
                 float factor) const {
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (Rule::kByChannel) {
      each_window(table, threads_, [&](const Table& window) {
        Passes<Rule>(kernels_, threads_, window, groups, factor).update_by_channel();
      });
    } else {
      Passes<Rule>(kernels_, threads_, table, groups, factor).update();
    }
  });
}

void Ops::measure_and_update(const std::string& rule, const Table& table,
                             const std::vector<Numbers>& groups, float factor) const {
  each_window(table, threads_, [&](const Table& window) {
    measure(rule, window, groups, factor);
    update(rule, window, groups, factor);
  });
}

}  // namespace apex_adapt::cpu
