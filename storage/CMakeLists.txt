# The only part of storage/ that the client links.
kvtier_library(kvtier_host_copy SOURCES copy/geometry.cc copy/host_copy.cc PUBLIC kvtier_base)

# Pure bookkeeping, shared with the cache core.
kvtier_library(kvtier_extents
  SOURCES arena_allocator.cc extent_allocator.cc ssd/index_records.cc
  PUBLIC kvtier_base)

kvtier_library(kvtier_storage
  SOURCES arena.cc copy_threads.cc generations.cc numa.cc small_file.cc
          ssd/budget.cc ssd/checksum.cc ssd/codec.cc ssd/committer.cc ssd/data_file.cc
          ssd/directory.cc ssd/index.cc ssd/index_rows.cc ssd/io_backend.cc ssd/io_scheduler.cc
          ssd/manifest.cc ssd/queue_depth.cc ssd/sqlite.cc ssd/ssd_erasure.cc ssd/ssd_store.cc ssd/ssd_transfers.cc
          ssd/ssd_upkeep.cc ssd/unstripe.cc ssd/uring_backend.cc
  PUBLIC kvtier_extents
  PRIVATE SQLite::SQLite3 PkgConfig::numa PkgConfig::uring PkgConfig::xxhash PkgConfig::zstd)
