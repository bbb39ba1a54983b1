kvtier_library(kvtier_trace SOURCES trace.cc PUBLIC kvtier_base PRIVATE nlohmann_json::nlohmann_json)

# Also used by the tests.
kvtier_library(kvtier_harness
  SOURCES daemon_process.cc device_bytes.cc payload.cc process.cc statistics.cc temp_dir.cc workloads.cc
  PUBLIC kvtier_admin kvtier_gpu kvtier_trace)

kvtier_library(kvtier_simulator
  SOURCES simulate/generators.cc simulate/modelled_tiers.cc simulate/simulation.cc
  PUBLIC kvtier_cache kvtier_harness kvtier_storage
  PRIVATE PkgConfig::xxhash)

add_executable(kvtier-bench
  chart.cc crowded_daemon.cc demo.cc direct_reads.cc main.cc replay.cc replay_worker.cc reports.cc
  scale.cc speed.cc
  speed_gpu.cc speed_pairs.cc speed_worker.cc trace_flags.cc
  simulate/command.cc simulate/results.cc)
target_link_libraries(kvtier-bench PRIVATE kvtier_simulator kvtier_client kvtier_command_line kvtier_meter
                      nlohmann_json::nlohmann_json PkgConfig::uring)
add_dependencies(kvtier-bench kvtierd)
