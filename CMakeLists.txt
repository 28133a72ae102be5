cmake_minimum_required(VERSION 3.21)
project(plait LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Plait's engine runs on Linux only")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  native/system/*.cpp native/transport/*.cpp native/control/*.cpp native/engine/*.cpp)
file(GLOB_RECURSE bindings CONFIGURE_DEPENDS native/bindings/*.cpp)

# Only libfabric's headers are needed here. The library is loaded when a job can use it.
option(PLAIT_FABRIC "Build the RDMA transport if libfabric's headers are found" ON)
find_path(FABRIC_INCLUDE_DIR rdma/fabric.h)
if(PLAIT_FABRIC AND FABRIC_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX "/fabric/absent\\.cpp$")
  include_directories(SYSTEM ${FABRIC_INCLUDE_DIR})
else()
  message(STATUS "Building without libfabric: hosts will be joined by TCP")
  list(FILTER sources EXCLUDE REGEX "/fabric/(library|port|bulk_port)\\.cpp$")
endif()

option(PLAIT_SANITIZERS "Build for `make sanitize` and `make fuzz`, and not the package" OFF)
if(PLAIT_SANITIZERS)
  add_subdirectory(tests/long/sanitizers)
  return()
endif()

add_subdirectory(native/kernels)

# A small call passes through a dozen files. Link-time optimisation makes one path of them.
nanobind_add_module(_native NOMINSIZE LTO NOSTRIP NB_SUPPRESS_WARNINGS ${sources} ${bindings})
target_compile_options(_native PRIVATE -Wall -Wextra -fno-plt)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # GCC would clear and copy small structures with `rep` instructions, which start slowly.
  set(strategy vector_loop:512:noalign,libcall:-1:noalign)
  set(flags -mmemset-strategy=${strategy} -mmemcpy-strategy=${strategy})
  target_compile_options(_native PRIVATE ${flags})
  target_link_options(_native PRIVATE ${flags})
endif()
target_link_libraries(_native PRIVATE plait_kernels Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION plait)
