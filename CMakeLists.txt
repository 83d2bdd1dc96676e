cmake_minimum_required(VERSION 3.22...4.1)
project(rowseed LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The first module also brings nanobind's own library, whose files compile sooner as one.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
nanobind_add_module(builds STABLE_ABI NOMINSIZE csrc/builds.cpp)
set(CMAKE_UNITY_BUILD OFF)
install(TARGETS builds LIBRARY DESTINATION rowseed/_native)

# With ROWSEED_CPU=native in the environment, only the best build for this processor is made.
if("$ENV{ROWSEED_CPU}" STREQUAL "native")
  try_run(status compiled ${CMAKE_BINARY_DIR} ${PROJECT_SOURCE_DIR}/csrc/builds.cpp
          COMPILE_DEFINITIONS -DROWSEED_PROGRAM -DROWSEED_BEST_ONLY=1 RUN_OUTPUT_VARIABLE best_builds)
elseif(NOT "$ENV{ROWSEED_CPU}" STREQUAL "")
  message(FATAL_ERROR "rowseed: ROWSEED_CPU must be native, or unset, got '$ENV{ROWSEED_CPU}'")
endif()
target_compile_definitions(builds PRIVATE ROWSEED_BEST_ONLY=$<BOOL:${best_builds}>)

# Each instruction set gets a module of its own, so the linker cannot hand one's inline functions to another.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_cpu_variant name)
  if(best_builds AND NOT cpu_${name} IN_LIST best_builds)
    return()
  endif()
  nanobind_add_module(cpu_${name} STABLE_ABI NOMINSIZE ${cpu_sources})
  target_compile_definitions(cpu_${name} PRIVATE ROWSEED_MODULE=cpu_${name})
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE Threads::Threads)
  install(TARGETS cpu_${name} LIBRARY DESTINATION rowseed/_native)
endfunction()

add_cpu_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mf16c -mbmi -mbmi2 -mpopcnt)
  add_cpu_variant(avx2 ${avx2})
  add_cpu_variant(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512ifma)
endif()

include(csrc/invariant/invariant.cmake)
include(csrc/cuda/cuda.cmake)
