// One communicator's ends of its pool's connections.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "transport/pool.h"
#include "transport/shm/staging.h"

namespace plait {

class Connections {
 public:
  Connections(std::unique_ptr<Context>, int rank, std::vector<Member>, std::size_t buffer_bytes);
  ~Connections();

  // Any thread may ask for an end. Only the progress engine uses one.
  Sender& sender(int peer, unsigned channel);
  Receiver& receiver(int peer, unsigned channel);

  // Passes on what senders hold. Returns whether any bytes left.
  bool flush();

  // See Receiver::report_to.
  void poll() { pool.sockets.poll(); }

  // Stages the loans that peers have declined. Returns whether there were any.
  bool restage() {
    return status.declines.load(std::memory_order_relaxed) != declines_seen_ && restage_all();
  }

  // Between calls: see Footprint.
  std::size_t footprint() const {
    std::size_t bytes = footprints_[kP2pChannel].bytes;
    for (unsigned channel = channels_.load(std::memory_order_relaxed); channel--;) {
      bytes += footprints_[channel].bytes;
    }
    return bytes;
  }
  void trim();

  // See Context. No end may be used after the first.
  void stop();
  void close() { context_->close(); }

  std::vector<SentCount> sent_to(int peer);

  int size() const { return members.size(); }
  bool is_on_one_host() const { return local_ranks_.size() == members.size(); }
  bool shares_memory(int peer) const { return segment_of(peer); }
  std::span<const LocalRank> local_ranks() const { return local_ranks_; }  // In order.

  // The number of the latest collective of a peer on this host, whatever has become of it.
  std::optional<std::uint64_t> issued_by(int peer) const;

  const int rank;
  const std::vector<Member> members;
  const std::size_t buffer_bytes;  // Of a staging buffer. No message is longer.
  ConnectionPool& pool;
  Status& status;
  Doorbell& doorbell;
  const std::shared_ptr<Heap> heap;
  Backlog backlog;

 private:
  using Place = std::pair<int, unsigned>;  // A peer and a channel.

  Segment* segment_of(int peer) const {
    return pool.endpoints[members[peer].process].segment.get();
  }
  LocalRank local(int peer) const { return {*segment_of(peer), members[peer].context}; }
  Route route(int peer, unsigned channel) const;

  // These need the mutex.
  Footprint& footprint_of(unsigned channel);
  Staging& staging(int peer, unsigned channel);
  std::unique_ptr<Sender> make_sender(int peer, unsigned channel);
  std::unique_ptr<Receiver> make_receiver(int peer, unsigned channel);

  bool restage_all();

  const std::unique_ptr<Context> context_;
  std::vector<LocalRank> local_ranks_;
  std::uint64_t declines_seen_;
  Footprint footprints_[kP2pChannel + 1];  // By channel, since each may have a thread of its own.
  std::atomic<unsigned> channels_ = 0;     // That plans use.
  std::mutex mutex_;
  std::map<Place, Staging> stagings_;
  std::map<Place, std::unique_ptr<Sender>> senders_;
  std::map<Place, std::unique_ptr<Receiver>> receivers_;
};

}  // namespace plait
