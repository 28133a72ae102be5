# The kernels alone, with a driver for pytest: no Python headers, so it can be cross-compiled.
cmake_minimum_required(VERSION 3.20)
project(plait_kernel_tests CXX)

add_subdirectory(../../../native/kernels kernels)

add_executable(driver driver.cpp)
target_compile_options(driver PRIVATE -Wall -Wextra)
target_link_libraries(driver PRIVATE plait_kernels)
