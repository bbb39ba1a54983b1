# The driver is loaded at run time and compiles the kernel's PTX itself, so no part of this needs the
# CUDA Toolkit. The PTX lies in the Python package, which must be installable by itself.
set(ptx ${PROJECT_SOURCE_DIR}/client/python/src/kvtier/_cuda/copy_kernel.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ptx})
file(READ ${ptx} kernel_text)
file(CONFIGURE OUTPUT copy_kernel.ptx.inc CONTENT "R\"ptx(@kernel_text@)ptx\"\n" @ONLY)

# The only part of gpu/ that the client links.
kvtier_library(kvtier_gpu_handles
  SOURCES copy_engines.cc cuda_api.cc device.cc export.cc flags.cc handles.cc vmm.cc
  PUBLIC kvtier_base
  PRIVATE absl::strings ${CMAKE_DL_LIBS})
target_include_directories(kvtier_gpu_handles PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

kvtier_library(kvtier_gpu SOURCES copy_lane.cc pinned_arena.cc utilization.cc PUBLIC kvtier_gpu_handles)

# Where the toolkit is present, the build checks cuda_api.h against its headers.
find_program(KVTIER_NVCC nvcc HINTS ${PROJECT_SOURCE_DIR}/build/cuda/nvidia/cu13/bin ENV CUDA_PATH
             PATH_SUFFIXES bin DOC "nvcc 12.0 or newer; OFF skips the check against CUDA's headers")
if(KVTIER_NVCC)
  file(REAL_PATH ${KVTIER_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH toolkit_bin)
  target_sources(kvtier_gpu PRIVATE cuda_api_check.cc)
  set_source_files_properties(cuda_api_check.cc PROPERTIES COMPILE_OPTIONS "-isystem;${toolkit_bin}/../include")
endif()
