# A program whose threads are ranks. See main.cpp.

add_compile_options(-fsanitize=thread)
add_link_options(-fsanitize=thread)

# The kernels use no threads, and the harness brings its own arithmetic.
list(FILTER sources EXCLUDE REGEX "/fabric/(library|port|bulk_port)\\.cpp$")
list(APPEND sources ${PROJECT_SOURCE_DIR}/native/transport/fabric/absent.cpp)
add_library(thread_engine OBJECT
  ${sources} ${harness} ${PROJECT_SOURCE_DIR}/native/kernels/non_temporal.cpp
  ${PROJECT_SOURCE_DIR}/native/kernels/strided.cpp rank.cpp scenarios.cpp)
target_precompile_headers(thread_engine PRIVATE ${standard_headers})

add_library(rank MODULE)
target_link_libraries(rank PRIVATE thread_engine)
foreach(function mmap munmap process_vm_readv __tsan_atomic64_store)
  target_link_options(rank PRIVATE LINKER:--wrap=${function})
endforeach()

add_executable(threads main.cpp memory.cpp)
target_link_libraries(threads PRIVATE thread_engine)
set_target_properties(threads PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(threads rank)
