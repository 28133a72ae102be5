#include "bindings/config.h"

#include <fcntl.h>
#include <nanobind/stl/string.h>

#include "bindings/fabric.h"
#include "bindings/fields.h"

namespace plait {

namespace {

// Python keeps its own descriptor, and closes it however start-up ends.
Descriptor duplicate(nb::handle fd) {
  if (fd.is_none()) return {};
  Descriptor copy(fcntl(nb::cast<int>(fd), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("keep a file descriptor");
  return copy;
}

// From a peer's record, as plait/bootstrap/transports/endpoints.py makes it.
PeerEndpoint read_endpoint(nb::handle record, const Layout& layout) {
  PeerEndpoint endpoint;
  if (!record.attr("memory").is_none()) {
    endpoint.segment = std::make_unique<Segment>(
        layout, duplicate(record.attr("memory")), duplicate(record.attr("doorbell")),
        nb::cast<pid_t>(record.attr("pid")), nb::cast<bool>(record.attr("uses_cma")));
  }
  for (nb::handle port : record.attr("ports")) {
    endpoint.address.push_back({nb::cast<std::string>(port[0]), nb::cast<int>(port[1])});
  }
  const auto name = nb::cast<std::string>(record.attr("transport"));
  const auto found = std::ranges::find(kNetworkTransportNames, name);
  if (found != std::end(kNetworkTransportNames)) {
    endpoint.network = static_cast<NetworkTransport>(found - kNetworkTransportNames);
  }
  return endpoint;
}

std::unique_ptr<Connections> read_connections(nb::handle config) {
  const Fields field{config};
  const nb::object records = config.attr("endpoints");
  const Layout layout{static_cast<int>(nb::len(records)), field("buffer_bytes")};
  std::vector<PeerEndpoint> endpoints;
  for (nb::handle record : records) endpoints.push_back(read_endpoint(record, layout));
  std::vector<Descriptor> listeners;
  for (nb::handle fd : config.attr("listeners")) listeners.push_back(duplicate(fd));
  const auto secret = nb::cast<nb::bytes>(config.attr("key"));
  Key key{};
  std::memcpy(key.data(), secret.c_str(), std::min(secret.size(), sizeof key));
  return std::make_unique<Connections>(nb::cast<int>(config.attr("rank")), std::move(endpoints),
                                       key, std::move(listeners),
                                       share_fabric(config.attr("fabric")));
}

Settings read_settings(nb::handle config) {
  const Fields field{config};
  return {.timeout = from_seconds(field("timeout")),
          .oversubscribed = field("oversubscribed"),
          .epoch = field("epoch"),
          .first_sequence = field("first_sequence"),
          .control = {from_seconds(field("heartbeat_timeout")),
                      nb::cast<std::string>(config.attr("name")),
                      nb::cast<std::string>(config.attr("status_socket"))},
          .non_temporal_from = field("non_temporal_from")};
}

std::unique_ptr<Trace> read_trace(nb::handle config, const std::string& name) {
  const nb::object file = config.attr("trace");
  if (file.is_none()) return nullptr;
  return std::make_unique<Trace>(TraceSettings{duplicate(file.attr("descriptor")),
                                               Fields{file}("origin"), Fields{config}("job_rank"),
                                               name});
}

}  // namespace

void construct(Communicator* self, nb::handle config, nb::handle callbacks) {
  const Fields field{config};
  const Settings settings = read_settings(config);
  std::vector<Descriptor> control_sockets;
  for (nb::handle record : config.attr("endpoints")) {
    control_sockets.push_back(duplicate(record.attr("control_socket")));
  }
  std::unique_ptr<Trace> trace = read_trace(config, settings.control.name);
  const CallSettings calls{.reproducible = field("reproducible"),
                           .has_precision = field("has_precision"),
                           .interprets = field("interprets")};
  new (self) Communicator(read_connections(config), std::move(control_sockets), settings,
                          std::move(trace), calls, callbacks);
}

}  // namespace plait
