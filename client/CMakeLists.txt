kvtier_library(kvtier_client
  SOURCES channel.cc client.cc connection.cc device_staging.cc exchanges.cc lease.cc load.cc
          publish.cc region.cc restore.cc session.cc session_regions.cc shared_memory.cc
          staged_transfer.cc staging.cc store.cc stream_order.cc
  PUBLIC kvtier_base
  PRIVATE kvtier_gpu_handles kvtier_host_copy kvtier_messages gRPC::grpc++)
target_include_directories(kvtier_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
add_library(kvtier::client ALIAS kvtier_client)

kvtier_library(kvtier_admin
  SOURCES admin.cc
  PUBLIC kvtier_messages
  PRIVATE kvtier_client)

add_executable(kvtier cli/check_text.cc cli/decisions_text.cc cli/json.cc cli/listing.cc
                      cli/listing_commands.cc cli/listing_text.cc cli/live.cc cli/main.cc cli/names.cc
                      cli/record.cc cli/status_text.cc cli/table.cc cli/tenant_limits.cc cli/upkeep.cc)
target_link_libraries(kvtier PRIVATE kvtier_admin kvtier_command_line absl::strings
                      nlohmann_json::nlohmann_json)

add_executable(kvtier-example example.cc)
target_link_libraries(kvtier-example PRIVATE kvtier::client)
