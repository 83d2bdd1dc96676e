# The `cuda` backend's extension. Where no nvcc can build it, the package is built without it.
include(CheckLanguage)

# Read before enable_language, which sets a default of its own.
set(cuda_targets ${CMAKE_CUDA_ARCHITECTURES})
if(NOT cuda_targets)
  set(cuda_targets $ENV{CUDAARCHS})
endif()

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "rowseed: no cuda backend, since no nvcc works here")
  return()
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(STATUS "rowseed: no cuda backend, since it needs nvcc 12.0 or later")
  return()
endif()

if(NOT cuda_targets)
  # The driver compiles the PTX for any later GPU.
  set(cuda_targets 80-real 90)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_targets)
  if(known_targets MATCHES "sm_100")
    list(APPEND cuda_targets 100-real)
  endif()
endif()
# So that a second configuration finds these, and not that default.
set(CMAKE_CUDA_ARCHITECTURES "${cuda_targets}" CACHE STRING "CUDA architectures" FORCE)
message(STATUS "rowseed: cuda backend for ${cuda_targets}")

nanobind_add_module(cuda STABLE_ABI NOMINSIZE ${CMAKE_CURRENT_LIST_DIR}/module.cpp ${CMAKE_CURRENT_LIST_DIR}/kernel.cu)
# The static runtime looks for the driver at its first call, so the extension imports without one.
set_target_properties(cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
install(TARGETS cuda LIBRARY DESTINATION rowseed/_native)
