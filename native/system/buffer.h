#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

namespace plait {

// Private memory that starts on a cache line and only grows.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    data_ = std::move(other.data_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }

  // Growing loses the contents.
  std::byte* at_least(std::size_t bytes) {
    if (bytes > size_) [[unlikely]] {
      const std::size_t size = (bytes + 63) & ~std::size_t{63};
      void* memory = std::aligned_alloc(64, size);
      if (!memory) throw std::bad_alloc();
      data_.reset(static_cast<std::byte*>(memory));
      size_ = size;
    }
    return data_.get();
  }

  std::byte* data() const { return data_.get(); }
  std::size_t size() const { return size_; }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  std::unique_ptr<std::byte, Free> data_;
  std::size_t size_ = 0;
};

}  // namespace plait
