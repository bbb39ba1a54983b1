# Built by the fuzz preset alone; tools/fuzz runs them.
function(kvtier_fuzzer name)
  add_executable(fuzz-${name} ${name}_fuzzer.cc)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz-${name} PRIVATE ${ARGN})
endfunction()

kvtier_fuzzer(index_rows kvtier_cache kvtier_storage)
kvtier_fuzzer(layout kvtier_host_copy)
kvtier_fuzzer(packet kvtier_memory_messages)
kvtier_fuzzer(trace kvtier_trace)
