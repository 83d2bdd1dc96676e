# The batch-invariant kernels. They ask less of a processor than the sampler's, so they have builds of their own.
# The two -fno-...-math flags change no value: they let loops with a comparison or a square root become vectors.
function(add_invariant_variant name)
  if(best_builds AND NOT invariant_${name} IN_LIST best_builds)
    return()
  endif()
  nanobind_add_module(invariant_${name} STABLE_ABI NOMINSIZE csrc/invariant/module.cpp)
  target_compile_definitions(invariant_${name} PRIVATE ROWSEED_MODULE=invariant_${name})
  target_compile_options(invariant_${name} PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno
                         -fno-strict-aliasing -Wall -Wextra ${ARGN})
  target_link_libraries(invariant_${name} PRIVATE Threads::Threads)
  install(TARGETS invariant_${name} LIBRARY DESTINATION rowseed/_native)
endfunction()

add_invariant_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(fma -mavx2 -mf16c -mfma)
  add_invariant_variant(avx2 ${fma})
  add_invariant_variant(avx512 ${fma} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
