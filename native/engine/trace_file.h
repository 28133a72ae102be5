// Writes the traces of a pool's communicators to their file, from a thread of its own.
//
// All ranks share one file, which plait/runtime/monitor/tracing.py begins. Each addition, made
// under a lock, leaves it whole, so that the trace of a job that is killed can be read too.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "system/clock.h"
#include "system/process.h"

namespace plait {

class Trace;

class TraceFile {
 public:
  TraceFile(Descriptor, int job_rank);
  ~TraceFile();

  void add(Trace&);
  void remove(Trace&);  // Its last events are still written.

 private:
  void run();
  bool append(Duration timeout);

  const Descriptor file_;
  const int job_rank_;
  std::string text_;  // The writer's own.

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Trace*> traces_;
  std::string last_words_;  // Of traces that have been removed.
  bool stopping_ = false;
  std::thread writer_;
};

}  // namespace plait
