# The driver is loaded at run time, so only the copy kernel needs the CUDA Toolkit.
find_program(KVTIER_NVCC nvcc HINTS ${PROJECT_SOURCE_DIR}/build/cuda/nvidia/cu13/bin ENV CUDA_PATH
             PATH_SUFFIXES bin DOC "nvcc 12.0 or newer; OFF builds without the copy kernel")

# The only part of gpu/ that the client links.
kvtier_library(kvtier_gpu_handles
  SOURCES cuda_api.cc device.cc export.cc handles.cc
  PUBLIC kvtier_base
  PRIVATE absl::strings ${CMAKE_DL_LIBS})

kvtier_library(kvtier_gpu
  SOURCES calibration.cc copy_engines.cc copy_lane.cc kernel_image.cc pinned_arena.cc utilization.cc
          vmm.cc
  PUBLIC kvtier_gpu_handles)

if(NOT KVTIER_NVCC)
  message(STATUS "No nvcc: building without the GPU copy kernel")
  return()
endif()

# Machine code for every architecture from sm_80 on that this nvcc knows, and PTX for later ones.
set(image ${CMAKE_CURRENT_BINARY_DIR}/copy_kernel.fatbin)
execute_process(COMMAND ${KVTIER_NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "sm_([89]|[1-9][0-9])0" architectures "${known}")
list(TRANSFORM architectures REPLACE "sm_(.*)" "-gencode=arch=compute_\\1,code=sm_\\1")
add_custom_command(
  OUTPUT ${image}
  COMMAND ${KVTIER_NVCC} --fatbin -std=c++17 -Werror all-warnings -I${PROJECT_SOURCE_DIR} ${architectures}
          -gencode=arch=compute_80,code=compute_80 -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/copy_kernel.cu
  DEPENDS copy_kernel.cu copy_kernel.h
  COMMENT "Compiling the copy kernel: ${architectures}"
  VERBATIM)
add_custom_command(
  OUTPUT ${image}.inc
  COMMAND sh -c "od -An -v -tu1 \"$0\" | sed 's/[0-9]\\+/&,/g' > \"$0.inc\"" ${image}
  DEPENDS ${image}
  VERBATIM)
add_custom_target(kvtier_kernel_image DEPENDS ${image}.inc)
add_dependencies(kvtier_gpu kvtier_kernel_image)
set_source_files_properties(kernel_image.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR} COMPILE_DEFINITIONS KVTIER_HAS_KERNEL_IMAGE)

file(REAL_PATH ${KVTIER_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH toolkit_bin)
target_sources(kvtier_gpu PRIVATE cuda_api_check.cc)
set_source_files_properties(cuda_api_check.cc PROPERTIES COMPILE_OPTIONS "-isystem;${toolkit_bin}/../include")
