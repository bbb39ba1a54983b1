set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

option(KVTIER_WERROR "Treat compiler warnings as errors" OFF)
set(KVTIER_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

# Every preset sees the system's prebuilt libraries through the same headers. KVTIER_INVARIANT does
# not depend on this.
add_compile_definitions(NDEBUG)
# The warnings that are off misfire inside Abseil and libstdc++ with GCC 12; clang-tidy covers them.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wshadow=local;-Wno-uninitialized;-Wno-maybe-uninitialized;-Wno-restrict>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${KVTIER_WERROR}>>:-Werror>")
if(CMAKE_UNITY_BUILD)
  # GCC takes the files of a batch for headers, where a member of a file-local type is a mistake.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()

if(KVTIER_SANITIZE)
  add_compile_options(-fsanitize=${KVTIER_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KVTIER_SANITIZE})
endif()

# kvtier_library(name SOURCES ... [PUBLIC ...] [PRIVATE ...]): a static library whose headers are
# included by their path from the repository root.
function(kvtier_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
