#include "transport/shm/segment.h"

#include <stdexcept>

namespace plait {

Segment::Segment(Descriptor memory, Descriptor eventfd, pid_t pid, bool uses_cma, std::size_t index,
                 std::size_t processes)
    : memory(std::make_shared<Descriptor>(std::move(memory))),
      eventfd(std::move(eventfd)),
      pid(pid),
      index(index),
      processes(processes),
      windows(*this->memory),
      uses_cma(uses_cma) {}

// A run of whole pages holds one record, or as many as fit in a page.
Status& Segment::status(std::uint64_t record) {
  const std::uint64_t start = record & -kPage, bytes = whole_pages(record_bytes(processes));
  std::lock_guard lock(mutex_);
  const bool is_mapped = records_.contains(start);
  if (record % alignof(Status) || record - start + record_bytes(processes) > bytes ||
      (!is_mapped && std::max(start, start + bytes) > memory->file_size())) {
    throw std::runtime_error("a peer named a record that its shared memory does not hold");
  }
  if (!is_mapped) records_.emplace(start, Mapping(*memory, start, bytes));
  return *reinterpret_cast<Status*>(records_[start].data() + (record - start));
}

}  // namespace plait
