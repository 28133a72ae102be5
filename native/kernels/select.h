// What each translation unit of kernels exports: a function that selects a kernel or a codec, or
// returns null for arguments that it does not serve, and for each instruction set a copy.
//
// Nothing else in those units may have external linkage. The linker keeps one copy of an inline
// function or template instance, and if it kept the AVX-512 copy, older CPUs would crash in it. So
// the headers they share use an unnamed namespace, and call no inline function of the standard
// library: hence plain arrays and compiler built-ins.
#pragma once

#include "kernels/quantization.h"
#include "kernels/reduce.h"

namespace plait::kernels {

Kernel select_scalar(DataType type, Operator op);
Kernel select_baseline(DataType type, Operator op);
Kernel select_avx2(DataType type, Operator op);
Kernel select_avx512(DataType type, Operator op);

// For `exact`, the codec that widens.
const Codec* select_baseline(DataType type, Precision precision);
const Codec* select_avx2(DataType type, Precision precision);
const Codec* select_avx512(DataType type, Precision precision);

void copy_baseline(std::byte* target, const std::byte* source, std::size_t bytes);
void copy_avx2(std::byte* target, const std::byte* source, std::size_t bytes);
void copy_avx512(std::byte* target, const std::byte* source, std::size_t bytes);

}  // namespace plait::kernels
