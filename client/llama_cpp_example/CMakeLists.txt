# A project of its own, built against an installed kvtier and an installed llama.cpp.
cmake_minimum_required(VERSION 3.16)
project(llama_cpp_example LANGUAGES C CXX)

find_package(kvtier 0.1 REQUIRED)
find_package(llama REQUIRED)

add_executable(llama-cpp-example main.cc)
target_link_libraries(llama-cpp-example PRIVATE kvtier::client llama xxhash ${CMAKE_DL_LIBS})
