# The program carries its Python workers, so that it runs wherever it is copied and its hash covers them.
foreach(name gate_worker gate_worker_llama_cpp gate_worker_transformers)
  set(worker ${PROJECT_SOURCE_DIR}/client/python/bench/${name}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${worker})
  file(READ ${worker} worker_source)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"python(@worker_source@)python\"\n" @ONLY)
endforeach()

kvtier_library(kvtier_gate
  SOURCES arm_daemon.cc command.cc experiment.cc geometry.cc machine.cc metrics.cc
          modelled_device.cc modelled_engine.cc plan.cc python_engine.cc report.cc runs.cc
          samples.cc verdict.cc workload.cc
  PUBLIC kvtier_command_line kvtier_harness
  PRIVATE kvtier_client civetweb::civetweb nlohmann_json::nlohmann_json PkgConfig::toml
          PkgConfig::xxhash)
target_include_directories(kvtier_gate PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
