find_package(Catch2 2.13 CONFIG REQUIRED)
include(Catch)

kvtier_library(kvtier_test_support
  SOURCES support/core_rig.cc support/faulty_disk.cc support/raw_worker.cc support/scrape.cc
          support/test_daemon.cc
          support/test_worker.cc
  PUBLIC kvtier_client kvtier_daemon kvtier_harness Catch2::Catch2 nlohmann_json::nlohmann_json)
# The tests spend their time in the libraries, and optimising them would double the build.
target_compile_options(kvtier_test_support PUBLIC -O0)
target_compile_definitions(kvtier_test_support PUBLIC KVTIER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# The core suites test the cache, its tiers and the transfers. None of them may need kvtier-bench.
file(GLOB suites CONFIGURE_DEPENDS base/*.cc client/*.cc daemon/*.cc faults/*.cc policy/*.cc storage/*.cc)
add_executable(kvtier-tests support/main.cc ${suites})
target_link_libraries(kvtier-tests PRIVATE kvtier_test_support SQLite::SQLite3)
add_dependencies(kvtier-tests kvtier kvtier_test_device kvtierd)
# Hides any GPU: these tests are about a machine without one.
catch_discover_tests(kvtier-tests PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)

# The C++ half of client/python/tests/test_fault_scenarios.py.
add_executable(kvtier-scenario-worker client/scenarios/worker.cc)
target_link_libraries(kvtier-scenario-worker PRIVATE kvtier_client nlohmann_json::nlohmann_json)
target_compile_options(kvtier-scenario-worker PRIVATE -O0)

add_library(kvtier_test_device SHARED
  gpu/test_device/address_space.cc gpu/test_device/contexts.cc gpu/test_device/copies.cc
  gpu/test_device/machine.cc gpu/test_device/memory.cc gpu/test_device/streams.cc
  gpu/test_device/vmm.cc)
target_include_directories(kvtier_test_device PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtier_test_device PRIVATE Threads::Threads)
set_target_properties(kvtier_test_device PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-device)

add_library(kvtier_test_nvml SHARED gpu/test_device/nvml.cc)
set_target_properties(kvtier_test_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-device)
add_dependencies(kvtier_test_device kvtier_test_nvml)

file(GLOB device_suites CONFIGURE_DEPENDS gpu/*.cc)
add_executable(kvtier-device-tests ${device_suites})
target_link_libraries(kvtier-device-tests PRIVATE kvtier_test_support)
add_dependencies(kvtier-device-tests kvtier kvtier_test_device kvtierd)
add_test(NAME "device regions on a real GPU" COMMAND kvtier-device-tests)
set_tests_properties("device regions on a real GPU" PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL ON)

# The arguments after `name` select the tests, in Catch2's syntax.
function(kvtier_test_on_test_device name)
  add_test(NAME "${name} on the test device" COMMAND kvtier-device-tests ${ARGN})
  set_tests_properties("${name} on the test device" PROPERTIES
    ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/test-device;CUDA_VISIBLE_DEVICES=0,1")
endfunction()
kvtier_test_on_test_device("device regions")
kvtier_test_on_test_device("device faults" [faults]~*benchmarks*)

if(NOT KVTIER_CORE_TESTS_ONLY)
  file(GLOB program_suites CONFIGURE_DEPENDS bench/*.cc end_to_end/*.cc)
  target_sources(kvtier-tests PRIVATE ${program_suites})
  target_link_libraries(kvtier-tests PRIVATE kvtier_gate kvtier_simulator)
  add_dependencies(kvtier-tests kvtier-bench kvtier-example kvtier_gate_plant)
  add_dependencies(kvtier-device-tests kvtier-bench)
  kvtier_test_on_test_device("kvtier-bench gpu" [bench],[faults]*benchmarks*)
endif()

# Preloaded into a daemon, ahead of any sanitizer's runtime.
add_library(kvtier_gate_plant MODULE bench/gate_plant/plant.cc)
target_compile_options(kvtier_gate_plant PRIVATE -fno-sanitize=all)
target_link_options(kvtier_gate_plant PRIVATE -fno-sanitize=all)
set_target_properties(kvtier_gate_plant PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-gate)

# The fuzz preset links these. Listing them here puts them in the compile database, for the linter.
add_library(kvtier_fuzzers OBJECT EXCLUDE_FROM_ALL
  fuzz/index_rows_fuzzer.cc fuzz/layout_fuzzer.cc fuzz/packet_fuzzer.cc fuzz/trace_fuzzer.cc)
target_link_libraries(kvtier_fuzzers PRIVATE kvtier_memory_messages)
