# The program carries its Python worker, so that it runs wherever it is copied and its hash covers it.
set(worker ${PROJECT_SOURCE_DIR}/client/python/bench/gate_worker.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${worker})
file(READ ${worker} worker_source)
file(CONFIGURE OUTPUT gate_worker.inc CONTENT "R\"python(@worker_source@)python\"\n" @ONLY)

kvtier_library(kvtier_gate
  SOURCES arm_daemon.cc command.cc experiment.cc geometry.cc machine.cc metrics.cc
          modelled_device.cc modelled_engine.cc plan.cc report.cc runs.cc samples.cc
          transformers_engine.cc verdict.cc workload.cc
  PUBLIC kvtier_command_line kvtier_harness
  PRIVATE kvtier_client civetweb::civetweb nlohmann_json::nlohmann_json PkgConfig::toml
          PkgConfig::xxhash)
target_include_directories(kvtier_gate PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
