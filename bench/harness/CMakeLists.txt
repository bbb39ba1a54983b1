kvtier_library(kvtier_trace SOURCES trace.cc PUBLIC kvtier_base PRIVATE nlohmann_json::nlohmann_json)

# What several benchmarks share. The tests use it too.
kvtier_library(kvtier_harness
  SOURCES cpu_ticks.cc daemon_process.cc device_bytes.cc payload.cc process.cc statistics.cc
          temp_dir.cc worker.cc workloads.cc
  PUBLIC kvtier_admin kvtier_client kvtier_gpu kvtier_trace)
