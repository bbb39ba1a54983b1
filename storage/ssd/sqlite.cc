#include "storage/ssd/sqlite.h"

#include <sqlite3.h>

#include "base/errors.h"

namespace kvtier {
namespace {

absl::Status StatusOf(sqlite3* database, int result) {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return absl::OkStatus();
  // The statements are fixed, so SQLITE_ERROR means that the schema is not what was written.
  const bool damaged =
      result == SQLITE_CORRUPT || result == SQLITE_NOTADB || result == SQLITE_ERROR;
  const Code otherwise = result == SQLITE_FULL ? Code::kResourceExhausted : Code::kUnavailable;
  return Error(damaged ? Code::kDataLoss : otherwise, "index: {}", sqlite3_errmsg(database));
}

}  // namespace

void Statement::Finalize::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

void Statement::Bind(int index, int64_t value) { sqlite3_bind_int64(handle_.get(), index, value); }

void Statement::Bind(int index, std::string_view blob) {
  sqlite3_bind_blob64(handle_.get(), index, blob.data(), blob.size(), SQLITE_STATIC);
}

absl::StatusOr<bool> Statement::Step() {
  const int result = sqlite3_step(handle_.get());
  if (result == SQLITE_ROW) return true;
  const absl::Status status = StatusOf(sqlite3_db_handle(handle_.get()), result);
  sqlite3_reset(handle_.get());
  KVTIER_RETURN_IF_ERROR(status);
  return false;
}

int64_t Statement::Integer(int column) const { return sqlite3_column_int64(handle_.get(), column); }

std::string_view Statement::Blob(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(handle_.get(), column));
  return {bytes, static_cast<size_t>(sqlite3_column_bytes(handle_.get(), column))};
}

void Database::Close::operator()(sqlite3* database) const { sqlite3_close_v2(database); }

absl::StatusOr<Database> Database::Open(const std::string& path) {
  sqlite3* handle = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &handle, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, nullptr);
  Database database;
  database.handle_.reset(handle);
  KVTIER_RETURN_IF_ERROR(StatusOf(handle, result));
  return database;
}

absl::Status Database::Execute(const std::string& sql) {
  return StatusOf(handle_.get(),
                  sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

absl::StatusOr<Statement> Database::Prepare(const char* sql) {
  sqlite3_stmt* handle = nullptr;
  KVTIER_RETURN_IF_ERROR(
      StatusOf(handle_.get(), sqlite3_prepare_v2(handle_.get(), sql, -1, &handle, nullptr)));
  Statement statement;
  statement.handle_.reset(handle);
  return statement;
}

absl::StatusOr<std::string> Database::Query(const char* sql) {
  KVTIER_ASSIGN_OR_RETURN(Statement statement, Prepare(sql));
  KVTIER_ASSIGN_OR_RETURN(const bool found, statement.Step());
  return std::string(found ? statement.Blob(0) : "");
}

void Database::ReportLogLength(uint64_t* frames) {
  const auto hook = [](void* target, sqlite3*, const char*, int length) {
    *static_cast<uint64_t*>(target) = length;
    return SQLITE_OK;
  };
  sqlite3_wal_hook(handle_.get(), hook, frames);
}

}  // namespace kvtier
