// Adds a communicator's calls to a timeline in Chrome's JSON format, which Perfetto opens.
#pragma once

#include <memory>
#include <mutex>

#include "engine/flight_recorder.h"
#include "engine/trace_file.h"

namespace plait {

struct TraceSettings {
  std::shared_ptr<TraceFile> file;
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

  // For the file: the events since the last call.
  std::string take_text();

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
  void spell(const Event&);
  unsigned track_for(const Event&);
  void begin(char phase, unsigned track, const std::string& name, Time);
  void name_track(unsigned track);

  const TraceSettings settings_;
  const Time zero_;
  const unsigned first_track_;

  std::mutex mutex_;
  std::vector<Event> events_;
  std::uint64_t dropped_ = 0;

  // Under the file's mutex.
  std::string text_;
  std::vector<Time> busy_until_;  // By track. Collectives have the first.
};

}  // namespace plait
