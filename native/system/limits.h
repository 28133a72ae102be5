// The resource limits that bear on shared memory: `ulimit -f` and `ulimit -v`.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <system_error>

namespace plait {

inline constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

// Thrown where a limit leaves no way to go on. Its message names the limit and the remedy.
class LimitError : public std::system_error {
 public:
  LimitError(int number, std::string message)
      : system_error(number, std::generic_category()), message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// It holds for a memfd too. Growing one past it raises SIGXFSZ, which kills by default.
std::uint64_t file_size_limit();

std::uint64_t address_space_limit();

// What can still be mapped under that limit, or kUnlimited.
std::uint64_t address_space_left();

}  // namespace plait
