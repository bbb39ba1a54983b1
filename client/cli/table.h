#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvtier {

struct Cell {
  enum Kind { kFigure, kWords };  // Aligned right and left.

  std::string_view title;
  Kind kind = kFigure;
  std::string text;                // The program's own. It stands before any names.
  std::vector<std::string> names;  // Users' text.
};

// Aligned columns under a line of titles. Every row has the same titles and kinds.
class Table {
 public:
  void Add(std::vector<Cell> row) { rows_.push_back(std::move(row)); }
  size_t size() const { return rows_.size(); }

  // To fit the width, it shortens names and then leaves out the `optional` columns, in their order;
  // a line may still be wider. Beyond `most_rows`, the last line counts the rows that were left
  // out. A table without rows has no lines.
  std::vector<std::string> Lines(size_t width = SIZE_MAX, size_t most_rows = SIZE_MAX,
                                 std::span<const std::string_view> optional = {}) const;

 private:
  std::vector<std::vector<Cell>> rows_;
};

}  // namespace kvtier
