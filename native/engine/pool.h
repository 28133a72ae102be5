// All that the communicators of one start-up share. It closes with the last of them.
#pragma once

#include "control/sockets.h"
#include "engine/progress_thread.h"
#include "engine/trace_file.h"
#include "engine/trimmer.h"
#include "engine/workers.h"

namespace plait {

struct Pool {
  Pool(std::unique_ptr<ConnectionPool> opened, std::vector<Stream> control_sockets,
       const std::string& status_socket)
      : connections(std::move(opened)),
        control(*connections, std::move(control_sockets), status_socket),
        progress_thread(connections->sleepers) {}

  const std::unique_ptr<ConnectionPool> connections;
  ControlSockets control;
  ProgressThread progress_thread;
  Workers workers;
  Trimmer trimmer;
  std::weak_ptr<TraceFile> trace_file;  // The bindings set it, under the GIL.
};

}  // namespace plait
