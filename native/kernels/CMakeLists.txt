# The reduction kernels. vector_kernels.cpp and quantized_kernels.cpp are compiled once for each
# instruction set; everything else gets no instruction-set flags, so that it can run before the CPU
# has been asked what it has.

function(plait_kernel_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
  # Contraction and fast-math would make the bits depend on the instruction set. The templates are
  # unusably slow without inlining, and -O3 adds only compile time to loops unrolled by hand.
  target_compile_options(${target} PRIVATE -O2 -fno-fast-math -ffp-contract=off -Wall -Wextra)
  # Link-time optimisation would merge code that was compiled under different flags.
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    INTERPROCEDURAL_OPTIMIZATION OFF)
endfunction()

# Defines plait::kernels::select_<name> and copy_<name>, compiled with the remaining arguments as flags.
function(plait_instruction_set name)
  set(target plait_kernels_${name})
  add_library(${target} OBJECT vector_kernels.cpp quantized_kernels.cpp)
  plait_kernel_options(${target})
  target_compile_definitions(${target} PRIVATE PLAIT_SELECT=select_${name} PLAIT_COPY=copy_${name})
  target_compile_options(${target} PRIVATE ${ARGN})
  target_sources(plait_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_library(plait_kernels STATIC dispatch.cpp non_temporal.cpp scalar_kernels.cpp strided.cpp)
plait_kernel_options(plait_kernels)

# On AArch64 the baseline is NEON.
plait_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  plait_instruction_set(avx2 -mavx2 -mf16c)
  plait_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mf16c)
endif()
