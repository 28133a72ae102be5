// Allocates the records and FIFOs of this process's segment.
//
// A peer may read a message after its sender has closed. So what a closed context had is used again
// only once every member on this host has closed too.
#pragma once

#include <list>
#include <vector>

#include "transport/shm/segment.h"

namespace plait {

// Any thread may use it.
class Arena {
 public:
  explicit Arena(Segment& own);

  // Both throw LimitError if there is no room. `rank` is for its message.
  std::uint64_t take_record(int rank);
  Mapping open_fifo(const LocalRank& sender, DirectoryEntry&, std::uint64_t bytes, int rank);

  // For a context that has closed. `members` are its communicator's ranks on this host.
  void retire(ContextId, std::vector<LocalRank> members);

  // Frees what nobody needs any more.
  void collect();

  const std::uint64_t end;  // The heap starts here.

 private:
  struct OpenFifo {
    DirectoryEntry* entry;
    std::uint64_t start, bytes;
  };

  struct Retired {
    ContextId context;
    std::vector<LocalRank> members;
  };

  // These need the mutex.
  std::uint64_t take(std::uint64_t bytes, int rank);
  void free(ContextId);

  Segment& own_;
  std::mutex mutex_;
  std::uint64_t unused_from_ = 0;
  std::vector<std::uint64_t> free_records_;
  std::map<std::uint64_t, std::vector<std::uint64_t>>
      free_fifos_;                                // By length, of which few occur.
  std::multimap<std::uint64_t, OpenFifo> fifos_;  // By their context's number.
  std::list<Retired> retired_;
};

}  // namespace plait
