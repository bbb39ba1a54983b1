// Owning wrappers for the few SQLite calls that the index makes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace kvtier {

// Errors have the code kDataLoss when the database is damaged.
class Statement {
 public:
  // Binds the values, integers or blobs, and runs to the end.
  template <typename... Values>
  absl::Status Run(const Values&... values) {
    [[maybe_unused]] int index = 0;
    (Bind(++index, values), ...);
    return Step().status();
  }

  // True if there is a row to read. Otherwise the statement is ready to run again.
  absl::StatusOr<bool> Step();
  int64_t Integer(int column) const;
  std::string_view Blob(int column) const;

 private:
  friend class Database;
  struct Finalize {
    void operator()(sqlite3_stmt* statement) const;
  };

  void Bind(int index, int64_t value);
  void Bind(int index, std::string_view blob);

  std::unique_ptr<sqlite3_stmt, Finalize> handle_;
};

class Database {
 public:
  static absl::StatusOr<Database> Open(const std::string& path);

  absl::Status Execute(const std::string& sql);
  absl::StatusOr<Statement> Prepare(const char* sql);
  // The first value of the first row, as text.
  absl::StatusOr<std::string> Query(const char* sql);

  // Replaces automatic checkpoints: after each commit, `frames` is set to the log's length.
  void ReportLogLength(uint64_t* frames);

 private:
  struct Close {
    void operator()(sqlite3* database) const;
  };

  std::unique_ptr<sqlite3, Close> handle_;
};

}  // namespace kvtier
