find_package(Catch2 2.13 CONFIG REQUIRED)
include(Catch)

add_executable(kvtier-tests
  support/core_rig.cc support/faulty_disk.cc support/main.cc support/raw_worker.cc
  support/test_daemon.cc support/test_worker.cc
  base/identity_test.cc base/text_test.cc
  bench/trace_test.cc
  client/data_paths_test.cc client/timeouts_test.cc
  daemon/cache_model_test.cc daemon/cache_rules_test.cc daemon/cache_transfers_test.cc
  daemon/config_test.cc daemon/protocol_test.cc daemon/ssd_tier_test.cc
  end_to_end/programs_test.cc end_to_end/restart_test.cc
  storage/copy_test.cc storage/extent_allocator_test.cc storage/ssd_test.cc)
target_link_libraries(kvtier-tests PRIVATE
  kvtier_client kvtier_daemon kvtier_harness Catch2::Catch2 nlohmann_json::nlohmann_json)
# The tests spend their time in the libraries, and optimising them would double the build.
target_compile_options(kvtier-tests PRIVATE -O0)
target_compile_definitions(kvtier-tests PRIVATE KVTIER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(kvtier-tests kvtier kvtier-bench kvtier-example kvtierd)
catch_discover_tests(kvtier-tests)
