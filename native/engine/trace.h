// Adds a communicator's calls to a timeline in Chrome's JSON format, which Perfetto opens.
//
// All ranks share one file, which plait/runtime/monitor/tracing.py begins. Each addition, made
// under a lock, leaves it whole, so that the trace of a job that is killed can be read too.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/flight_recorder.h"
#include "system/process.h"

namespace plait {

struct TraceSettings {
  Descriptor file;
  std::int64_t origin;  // The timeline's zero, in nanoseconds of the wall clock.
  int job_rank;
  std::string name;
};

class Trace {
 public:
  explicit Trace(TraceSettings);
  ~Trace();

  // For the progress engine. The requests' plans must outlive this.
  void add_end(const Request&, bool done);
  void add_wait(const Request&, const std::vector<int>& blockers);

 private:
  struct Event {
    enum class Kind : std::uint8_t { done, failed, wait };

    Kind kind;
    std::uint64_t sequence;  // Zero for a send or a receive.
    Time start, end;
    Call call;
    P2pCall p2p;
    std::vector<int> blockers;
  };

  void add(Event::Kind, const Request&, std::vector<int> blockers);
  void run();
  void spell(const Event&);
  unsigned track_for(const Event&);
  void begin(char phase, unsigned track, const std::string& name, Time);
  void name_track(unsigned track);
  bool append(Duration timeout);

  const TraceSettings settings_;
  const Time zero_;
  const unsigned first_track_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Event> events_;
  std::uint64_t dropped_ = 0;
  bool stopping_ = false;

  // The writer's own.
  std::string text_;
  std::vector<Time> busy_until_;  // By track. Collectives have the first.
  std::thread writer_;
};

}  // namespace plait
