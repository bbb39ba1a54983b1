# An engine's project, which knows nothing of kvtier but its name. Engines link the client into a
# plugin, so this one does too.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES CXX)

find_package(kvtier 0.1 REQUIRED)
if(NOT EXISTS ${kvtier_PROTO_DIR}/kvtier/v1/cache.proto)
  message(FATAL_ERROR "kvtier_PROTO_DIR is ${kvtier_PROTO_DIR}, which lacks cache.proto")
endif()

# The test copies client/example.cc here. All of the archive goes in, so that a symbol that any part
# of it lacks is an error.
add_library(worker SHARED example.cc)
target_link_libraries(worker PRIVATE
  -Wl,--no-undefined -Wl,--whole-archive $<TARGET_FILE:kvtier::client> -Wl,--no-whole-archive
  kvtier::client)

# Its main() is the library's.
file(TOUCH ${PROJECT_BINARY_DIR}/empty.cc)
add_executable(consumer ${PROJECT_BINARY_DIR}/empty.cc)
target_link_libraries(consumer PRIVATE worker)
