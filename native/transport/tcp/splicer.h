// Zero-copy sends: gives a socket the caller's own pages, where `send` would clear new ones and
// copy into them.
//
// The kernel reads the pages at any time until the peer has received them, and never says when.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "system/process.h"

namespace plait {

struct Pipe {
  Descriptor out, in;
};

// Pages pass through a pipe. A user may have only so many long ones, so a pool's sockets share few.
class Pipes {
 public:
  std::optional<Pipe> take();
  void give_back(Pipe);

 private:
  std::mutex mutex_;
  std::vector<Pipe> spare_;
  unsigned made_ = 0;
};

class Splicer {
 public:
  explicit Splicer(Pipes& pipes) : pipes_(pipes) {}

  // As `send` without waiting. Until all of `bytes` have gone, each call must pass on the rest.
  // Where pages cannot be handed over, it copies them.
  ssize_t send(const Descriptor& socket, std::span<const std::byte> bytes);

 private:
  Pipes& pipes_;
  std::optional<Pipe> pipe_;  // While it holds any bytes.
  std::size_t held_ = 0;
};

}  // namespace plait
