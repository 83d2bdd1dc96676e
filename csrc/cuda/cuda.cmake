# The `cuda` backend's extension. Where no nvcc can build it, the package is built without it.
include(CheckLanguage)

set(cuda_targets 80-real 90-real 100-real)
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(cuda_targets ${CMAKE_CUDA_ARCHITECTURES})
  set(cuda_targets_given ON)
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(cuda_targets $ENV{CUDAARCHS})
  set(cuda_targets_given ON)
endif()

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "rowseed: no working nvcc, so no cuda backend")
  return()
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(STATUS "rowseed: the cuda backend needs nvcc 12.0 or later, so it is left out")
  return()
endif()

if(NOT cuda_targets_given)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    list(REMOVE_ITEM cuda_targets 100-real)
  endif()
  # The driver compiles this PTX for any later GPU.
  list(APPEND cuda_targets 90-virtual)
endif()

nanobind_add_module(cuda STABLE_ABI NOMINSIZE ${CMAKE_CURRENT_LIST_DIR}/module.cpp ${CMAKE_CURRENT_LIST_DIR}/kernel.cu)
# The static runtime looks for the driver at its first call, so the extension imports without one.
set_target_properties(cuda PROPERTIES CUDA_ARCHITECTURES "${cuda_targets}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
install(TARGETS cuda LIBRARY DESTINATION rowseed/_native)
