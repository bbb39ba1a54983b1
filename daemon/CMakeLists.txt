kvtier_library(kvtier_cache
  SOURCES cache/cache.cc cache/chains.cc cache/gpu_space.cc cache/hit_rules.cc cache/holds.cc
          cache/inventory.cc cache/leases.cc cache/loads.cc cache/misses.cc cache/namespaces.cc
          cache/promotions.cc cache/quota.cc cache/tenants.cc cache/victims.cc cache/watches.cc
          cache/ram_space.cc cache/reads.cc cache/segment_refs.cc cache/sweeper.cc cache/tree.cc
          cache/ssd/attachment.cc cache/ssd/flushes.cc cache/ssd/health.cc cache/ssd/placement.cc
          cache/ssd/sizer.cc cache/ssd/space.cc cache/ssd/tier.cc cache/ssd/usage_saver.cc
          cache/ssd/write_queue.cc
  PUBLIC kvtier_extents kvtier_policy absl::node_hash_set)

kvtier_library(kvtier_meter
  SOURCES telemetry/check.cc telemetry/meter.cc telemetry/recent.cc
  PUBLIC kvtier_cache)

kvtier_library(kvtier_daemon
  SOURCES bindings.cc config.cc config_sources.cc config_tenants.cc
          daemon.cc ledger.cc log.cc machine.cc path_spelling.cc
          preflight.cc reload.cc runtime_home.cc settings.cc supervisor.cc
          remote/aws_settings.cc remote/config.cc remote/curl_handle.cc remote/fetch_plan.cc
          remote/fetcher.cc remote/generation_exchange.cc remote/link.cc remote/local_cache.cc
          remote/object_format.cc remote/object_receiver.cc remote/object_store.cc remote/remote.cc
          remote/s3_client.cc remote/s3_store.cc remote/uploader.cc remote/valkey_connection.cc
          remote/valkey_store.cc
          rpc/admin_calls.cc rpc/calls.cc rpc/grpc_servers.cc rpc/listener.cc rpc/memory_server.cc
          rpc/publish_calls.cc rpc/region_calls.cc rpc/restore_calls.cc rpc/worker_calls.cc
          rpc/list_call.cc rpc/policy_calls.cc rpc/report_call.cc rpc/upkeep_calls.cc rpc/watch_call.cc
          telemetry/live_sizing.cc telemetry/metric_list.cc telemetry/metrics.cc
          telemetry/metrics_server.cc telemetry/recorder.cc
          transfer/driver.cc transfer/driver_access.cc
          transfer/driver_orders.cc transfer/host_copies.cc transfer/regions.cc
          transfer/gpus.cc transfer/region_mapper.cc transfer/transfer.cc transfer/upkeep.cc
          transfer/ssd_shares.cc transfer/store_keeper.cc transfer/store_runner.cc transfer/worker.cc
  PUBLIC kvtier_meter kvtier_gpu kvtier_host_copy kvtier_storage
  PRIVATE ${GRPC_REFLECTION_LIBRARY} kvtier_services absl::strings absl::synchronization spdlog::spdlog
          PkgConfig::prometheus civetweb::civetweb-cpp PkgConfig::systemd PkgConfig::toml
          PkgConfig::curl PkgConfig::hiredis)

add_executable(kvtierd doctor.cc main.cc)
target_link_libraries(kvtierd PRIVATE kvtier_daemon kvtier_command_line nlohmann_json::nlohmann_json)
