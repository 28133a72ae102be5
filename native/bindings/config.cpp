#include "bindings/config.h"

#include <nanobind/stl/string.h>

#include "bindings/fields.h"
#include "bindings/pool.h"

namespace plait {

namespace {

std::vector<Member> read_members(nb::handle config) {
  std::vector<Member> members;
  for (nb::handle member : config.attr("members")) {
    members.push_back({nb::cast<int>(member[0]),
                       {nb::cast<std::uint64_t>(member[1]), nb::cast<std::uint64_t>(member[2])}});
  }
  return members;
}

Settings read_settings(nb::handle config) {
  const Fields field{config};
  return {.timeout = from_seconds(field("timeout")),
          .oversubscribed = field("oversubscribed"),
          .epoch = field("epoch"),
          .first_sequence = field("first_sequence"),
          .control = {from_seconds(field("heartbeat_timeout")),
                      nb::cast<std::string>(config.attr("name"))},
          .non_temporal_from = field("non_temporal_from")};
}

std::unique_ptr<Trace> read_trace(nb::handle config, const std::string& name, Pool& pool) {
  const nb::object opened = config.attr("trace");
  if (opened.is_none()) return nullptr;
  const int job_rank = Fields{config}("job_rank");
  std::shared_ptr<TraceFile> file = pool.trace_file.lock();
  if (!file) {
    pool.trace_file = file =
        std::make_shared<TraceFile>(duplicate(opened.attr("descriptor")), job_rank);
  }
  return std::make_unique<Trace>(TraceSettings{file, Fields{opened}("origin"), job_rank, name});
}

}  // namespace

void construct(Communicator* self, nb::handle config, nb::handle callbacks) {
  const Fields field{config};
  Settings settings = read_settings(config);
  const CallSettings calls{.reproducible = field("reproducible"),
                           .has_precision = field("has_precision"),
                           .interprets = field("interprets")};
  Reservation reserved = take_reservation(config.attr("reservation"));
  settings.workers = &reserved.pool->workers;
  std::unique_ptr<Trace> trace = read_trace(config, settings.control.name, *reserved.pool);
  auto connections = std::make_unique<Connections>(std::move(reserved.context), field("rank"),
                                                   read_members(config), field("buffer_bytes"));
  new (self) Communicator(reserved.pool, std::move(connections), settings, std::move(trace), calls,
                          callbacks);
}

}  // namespace plait
