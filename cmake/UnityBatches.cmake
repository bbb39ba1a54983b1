# Sorts each target's sources into batches for a unity build, which compiles a batch as one file and
# so parses the large Abseil, protobuf and Catch2 headers once for the whole batch.
#
# In a batch, one file's local names are visible to the files after it, where they could clash with
# a name or hide it. A file that mentions such a name goes into another batch, so that
# nobody has to choose names with the batches in mind.

# Sets `out` to the names that the source `text` keeps to itself: its constants, its aliases, and
# whatever its anonymous namespaces declare. This relies on clang-format, which starts such
# declarations, and nothing inside them, in the first column.
function(kvtier_file_local_names text out)
  string(REGEX REPLACE "[][;{=\\]" "(" text "${text}") # Now every declared name ends at "(" or ":".
  string(REGEX MATCHALL "\n(}  // namespace|[a-zA-Z][^(\n]*)" lines "${text}")
  set(names)
  set(inside OFF)
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "( final)? : .*" "" line "${line}")
    if(line STREQUAL "\nnamespace ")
      set(inside ON)
    elseif(line STREQUAL "\n}  // namespace")
      set(inside OFF)
    elseif((inside OR line MATCHES "^\n(constexpr|static|using) ") AND line MATCHES "[ :]([A-Za-z0-9_]+) *$")
      list(APPEND names ${CMAKE_MATCH_1})
    endif()
  endforeach()
  set(${out} ${names} PARENT_SCOPE)
endfunction()

# Puts each source of `target` into the first batch whose file-local names it does not mention.
function(kvtier_batch_target target)
  get_target_property(directory ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  list(FILTER sources EXCLUDE REGEX "\\.pb\\.cc$") # protoc gives every file the same local names.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${directory})
    file(READ ${source} text)
    if(text MATCHES "#define[^\n]*\n+#include")
      continue() # The macro configures a header, which an earlier file could have included.
    endif()
    kvtier_file_local_names("${text}" names)
    string(REGEX REPLACE "//[^\n]*|\"[^\"\n]*\"" "" code "${text}") # Without comments and strings.
    set(batch 0)
    # A name after ".", "->" or "::" is a member, which no file-local name can hide.
    while(names_in_${batch} AND code MATCHES "[^.>:A-Za-z0-9_](${names_in_${batch}})[^A-Za-z0-9_]")
      math(EXPR batch "${batch} + 1")
    endwhile()
    list(APPEND names ${names_in_${batch}})
    list(JOIN names "|" names_in_${batch})
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${batch})
  endforeach()
endfunction()

function(kvtier_batch_directory directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(target IN LISTS targets)
    kvtier_batch_target(${target})
  endforeach()
  foreach(child IN LISTS children)
    kvtier_batch_directory(${child})
  endforeach()
endfunction()
