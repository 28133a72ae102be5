// Gives a socket the caller's own pages, where `send` would clear new ones and copy into them.
//
// The kernel reads the pages at any time until the peer has received them, and never says when.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>

#include "system/process.h"

namespace plait {

class Splicer {
 public:
  // As `send` without waiting. Until all of `bytes` have gone, each call must pass on the rest.
  // Where pages cannot be handed over, it copies them.
  ssize_t send(const Descriptor& socket, std::span<const std::byte> bytes);

 private:
  bool open();

  Descriptor out_, in_;   // A pipe's ends.
  std::size_t held_ = 0;  // In the pipe.
  bool refused_ = false;
};

}  // namespace plait
