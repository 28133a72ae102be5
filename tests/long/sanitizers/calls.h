// Requests as the bindings would make them, with arrays whose right contents are known.
#pragma once

#include <span>

#include "engine/request.h"
#include "tests/long/sanitizers/script.h"
#include "transport/shm/heap.h"

namespace plait::testing {

// An array of 32-bit words, in the heap if one is given.
class Words {
 public:
  Words(std::size_t count, Heap* = nullptr, std::size_t stride = 1);
  Words(const Words&) = delete;
  ~Words();

  std::uint32_t& operator[](std::size_t index) const { return data_[index * stride_]; }
  void view(Array&, std::size_t first, std::size_t count) const;

  const std::size_t count;

 private:
  Heap* const heap_;
  const std::size_t stride_;
  std::uint32_t* data_;
};

struct Storage {
  Heap* heap = nullptr;
  std::size_t stride = 1;
  bool in_place = false;  // Where the plan allows it.
};

// Ranks must agree on `words`, the length of a block, and on `seed`.
class Collective {
 public:
  Collective(const Exercise&, int rank, std::size_t words, unsigned seed, Storage = {});

  bool is_right() const;

  // What a caller is free to do once the call has ended.
  void overwrite();

  Request request;

 private:
  const Exercise& exercise_;
  const std::size_t words_;
  const unsigned seed_;
  const bool in_place_;
  Words input_, output_;
};

// The contents follow from the tag and the length.
class Message {
 public:
  Message(Request::Kind, int peer, std::uint32_t tag, std::size_t words, std::size_t stride = 1);

  bool is_right() const;
  void overwrite();

  Request request;

 private:
  Words words_;
};

}  // namespace plait::testing
