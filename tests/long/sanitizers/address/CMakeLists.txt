# plait._native and the fuzz target, which share the engine's objects.

# The check of virtual tables opens a pipe, and so fails in a rank that has no descriptor left.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -D_GLIBCXX_ASSERTIONS -fsanitize-address-outline-instrumentation)
add_link_options(${sanitizers})

add_library(address_engine OBJECT ${sources})
target_compile_options(address_engine PRIVATE -fsanitize=fuzzer-no-link)
target_precompile_headers(address_engine PRIVATE ${standard_headers})

# Only the engine is optimised, for the fuzzer's sake. The rest would take twice as long to compile.
add_compile_options(-O0)

# The baseline stands in for the wider instruction sets, which are made of the same source.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/native/kernels/*.cpp)
add_library(address_kernels OBJECT ${kernels})
target_compile_options(address_kernels PRIVATE -ffp-contract=off)
target_compile_definitions(address_kernels PRIVATE
  PLAIT_SELECT=select_baseline PLAIT_COPY=copy_baseline
  select_avx2=select_baseline select_avx512=select_baseline
  copy_avx2=copy_baseline copy_avx512=copy_baseline)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${bindings} canary.cpp)
target_precompile_headers(_native PRIVATE ${standard_headers} <nanobind/nanobind.h>)
target_link_libraries(_native PRIVATE address_engine address_kernels Python::NumPy)
target_link_options(_native PRIVATE -shared-libsan)

file(GLOB fuzz_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/long/fuzz/*.cpp)
add_executable(wire ${fuzz_sources} ${harness})
target_precompile_headers(wire PRIVATE ${standard_headers})
target_link_libraries(wire PRIVATE address_engine address_kernels)
target_link_options(wire PRIVATE -fsanitize=fuzzer)

# Python is not linked with the sanitizers' library, and so must preload it.
execute_process(
  COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${runtime}")  # Some distributions put the processor in the folder's name.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
file(CREATE_LINK ${runtime} ${PROJECT_BINARY_DIR}/libasan.so SYMBOLIC)
configure_file(sitecustomize.py ${PROJECT_BINARY_DIR} COPYONLY)
