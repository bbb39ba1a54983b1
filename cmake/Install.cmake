# What `cmake --install` gives, once the target kvtier_installed is built. The component `programs`
# is the Debian package's content, and `client` is what an engine builds against.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# ---- programs ----

install(TARGETS kvtierd kvtier kvtier-bench COMPONENT programs)
install(DIRECTORY proto/kvtier DESTINATION ${CMAKE_INSTALL_DATADIR}/kvtier/proto COMPONENT programs)
install(FILES deploy/grafana-dashboard.json deploy/prometheus-rules.yml
        DESTINATION ${CMAKE_INSTALL_DATADIR}/kvtier COMPONENT programs)
install(DIRECTORY bench/plans DESTINATION ${CMAKE_INSTALL_DATADIR}/kvtier COMPONENT programs)
install(FILES README.md TYPE DOC COMPONENT programs)
install(DIRECTORY docs TYPE DOC COMPONENT programs)

set(man_pages)
foreach(page kvtierd.8 kvtier.1 kvtier-bench.1)
  cmake_path(GET page STEM program)
  string(REGEX MATCH "[0-9]$" section ${page})
  set(template ${PROJECT_SOURCE_DIR}/deploy/man/${page}.in)
  set(output ${PROJECT_BINARY_DIR}/man/${page})
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${PROJECT_SOURCE_DIR}/tools/generate-man-page $<TARGET_FILE:${program}> ${template} ${output}
    DEPENDS ${program} ${template} tools/generate-man-page deploy/man/from-help.awk
    VERBATIM)
  list(APPEND man_pages ${output})
  install(FILES ${output} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section} COMPONENT programs)
endforeach()

# ---- client ----

# One archive of the objects that kvtier_client links, so that the internal targets stay internal.
set(parts base client gpu_handles host_copy memory_messages messages)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:kvtier_\\0>")
add_library(kvtier_client_archive STATIC ${parts})
set_target_properties(kvtier_client_archive PROPERTIES
  EXPORT_NAME client OUTPUT_NAME kvtier_client LINKER_LANGUAGE CXX)
target_compile_features(kvtier_client_archive INTERFACE cxx_std_20)
# kvtierConfig.cmake.in finds these again.
target_link_libraries(kvtier_client_archive
  PUBLIC absl::status absl::statusor
  PRIVATE absl::flat_hash_map absl::strings fmt::fmt OpenSSL::Crypto protobuf::libprotobuf
          $<INSTALL_INTERFACE:PkgConfig::kvtier_grpc> Threads::Threads ${CMAKE_DL_LIBS})

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvtier)
configure_package_config_file(cmake/kvtierConfig.cmake.in cmake/kvtierConfig.cmake
  INSTALL_DESTINATION ${config_dir} PATH_VARS CMAKE_INSTALL_DATADIR)
write_basic_package_version_file(cmake/kvtierConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS kvtier_client_archive EXPORT kvtierTargets COMPONENT client
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY base/include/kvtier client/include/kvtier TYPE INCLUDE COMPONENT client)
install(DIRECTORY proto/kvtier DESTINATION ${CMAKE_INSTALL_DATADIR}/kvtier/proto COMPONENT client)
install(EXPORT kvtierTargets NAMESPACE kvtier:: DESTINATION ${config_dir} COMPONENT client)
install(FILES ${PROJECT_BINARY_DIR}/cmake/kvtierConfig.cmake
              ${PROJECT_BINARY_DIR}/cmake/kvtierConfigVersion.cmake
        DESTINATION ${config_dir} COMPONENT client)

add_custom_target(kvtier_installed ALL DEPENDS ${man_pages})
add_dependencies(kvtier_installed kvtier_client_archive)
