// The fuzzer's bytes, as choices and as data. At their end, every choice is zero.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

#include "tests/long/sanitizers/sites.h"

namespace plait::testing {

class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  explicit operator bool() const { return !rest_.empty(); }

  std::string_view take(std::size_t max_bytes) {
    const std::string_view taken = rest_.substr(0, max_bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename T>
  T as() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  unsigned below(unsigned limit) { return as<std::uint8_t>() % limit; }
  std::string_view piece() { return take(below(256)); }
  std::string_view rest() { return std::exchange(rest_, {}); }

 private:
  std::string_view rest_;
};

// Two ranks on two hosts, which last for all inputs.
struct World {
  Script script;
  std::vector<Site> sites;
};

// Has the kernel forget a socket as it closes, or thousands a second would use up the ports.
void never_linger(const Descriptor& socket);

// All that has arrived.
std::string drain(const Descriptor& socket);

void fuzz_frames(Input&, World&);
void fuzz_control_socket(Input&, World&);
void fuzz_hello(Input&, World&);
void fuzz_stream(Input&, World&);
void fuzz_packets(Input&, World&);

}  // namespace plait::testing
