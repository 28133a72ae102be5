# The engine, compiled twice with Clang: once for AddressSanitizer, UndefinedBehaviorSanitizer and
# the fuzzer, and once for ThreadSanitizer. The top CMakeLists.txt finds the sources.

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include_directories(${PROJECT_SOURCE_DIR}/native ${PROJECT_SOURCE_DIR})
add_compile_options(-O1 -gline-tables-only -fno-omit-frame-pointer)
add_compile_options(-Wno-deprecated-declarations)  # Clang finds them within libstdc++ 12.
link_libraries(Threads::Threads ${CMAKE_DL_LIBS})

# Most of the time for a file would go to parsing these.
set(standard_headers
  <algorithm> <atomic> <chrono> <condition_variable> <deque> <functional> <list> <map> <memory>
  <mutex> <optional> <span> <string> <thread> <unordered_map> <variant> <vector>)

# For the programs that run the engine without Python.
file(GLOB harness CONFIGURE_DEPENDS *.cpp)

add_subdirectory(address)
add_subdirectory(threads)
