kvtier_library(kvtier_base
  SOURCES descriptor_socket.cc errors.cc huge_pages.cc keys.cc namespace.cc posix.cc results.cc runtime_dir.cc
          sha256.cc size_text.cc text.cc thread_pool.cc
  PUBLIC absl::status absl::statusor absl::any_invocable absl::flat_hash_map absl::flat_hash_set
         absl::inlined_vector absl::btree absl::node_hash_map fmt::fmt Threads::Threads
  PRIVATE OpenSSL::Crypto absl::strings)
target_include_directories(kvtier_base PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(kvtier_base PUBLIC KVTIER_VERSION="${PROJECT_VERSION}")

kvtier_library(kvtier_command_line SOURCES command_line.cc PUBLIC kvtier_base PRIVATE CLI11::CLI11)
