cmake_minimum_required(VERSION 3.25)
project(kvtier VERSION 0.1.0 LANGUAGES C CXX)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

option(KVTIER_BUILD_TESTS "Build the test suites" ON)

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(policy)
add_subdirectory(storage)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(bench)
if(KVTIER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
