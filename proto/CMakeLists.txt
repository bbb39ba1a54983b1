set(generated ${CMAKE_CURRENT_BINARY_DIR})
set(protos kvtier/v1/cache.proto kvtier/v1/admin.proto kvtier/v1/memory.proto)
foreach(proto IN LISTS protos)
  string(REGEX REPLACE "\\.proto$" "" stem ${generated}/${proto})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated}
            --grpc_out ${generated} --plugin protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${proto}
    DEPENDS ${protos})
endforeach()

kvtier_library(kvtier_memory_messages
  SOURCES ${generated}/kvtier/v1/memory.pb.cc
  PUBLIC kvtier_base protobuf::libprotobuf)
target_include_directories(kvtier_memory_messages SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)

# Messages and their translation to the project's own types, without gRPC.
kvtier_library(kvtier_messages
  SOURCES ${generated}/kvtier/v1/cache.pb.cc ${generated}/kvtier/v1/admin.pb.cc
          convert.cc
  PUBLIC kvtier_memory_messages)

kvtier_library(kvtier_services
  SOURCES ${generated}/kvtier/v1/cache.grpc.pb.cc ${generated}/kvtier/v1/admin.grpc.pb.cc
  PUBLIC kvtier_messages gRPC::grpc++)
