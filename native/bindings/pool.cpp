#include "bindings/pool.h"

#include <fcntl.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/fabric.h"

namespace plait {

namespace {

// In a forked child both leave the pool untouched: its threads are gone, and its locks may be held.
struct ReservationHandle {
  explicit ReservationHandle(std::shared_ptr<Pool> pool)
      : held(new Reservation{pool, std::make_unique<Context>(*pool->connections)}) {}
  ReservationHandle(ReservationHandle&&) = default;
  ~ReservationHandle() { cancel(); }

  void cancel() {
    if (depth != fork_depth) (void)held.release();
    held.reset();
  }

  Reservation& get() const {
    if (!held || depth != fork_depth) raise(PyExc_ValueError, "the reservation has ended");
    return *held;
  }

  std::unique_ptr<Reservation> held;
  unsigned depth = fork_depth;
};

// It does not keep the pool open.
struct PoolHandle {
  std::shared_ptr<Pool> lock() const { return depth == fork_depth ? pool.lock() : nullptr; }

  std::weak_ptr<Pool> pool;
  unsigned depth = fork_depth;
};

// From the peers' records, as plait/bootstrap/transports/endpoints.py makes them.
std::vector<PeerEndpoint> read_endpoints(nb::handle records) {
  const auto is_local = [](nb::handle record) { return !record.attr("memory").is_none(); };
  std::size_t locals = 0, index = 0;
  for (nb::handle record : records) locals += is_local(record);
  std::vector<PeerEndpoint> endpoints;
  for (nb::handle record : records) {
    PeerEndpoint& endpoint = endpoints.emplace_back();
    if (is_local(record)) {
      endpoint.segment = std::make_unique<Segment>(
          duplicate(record.attr("memory")), duplicate(record.attr("doorbell")),
          nb::cast<pid_t>(record.attr("pid")), nb::cast<bool>(record.attr("uses_cma")), index++,
          locals);
    }
    for (nb::handle port : record.attr("ports")) {
      endpoint.address.push_back({nb::cast<std::string>(port[0]), nb::cast<int>(port[1])});
    }
    const auto name = nb::cast<std::string>(record.attr("transport"));
    const auto found = std::ranges::find(kNetworkTransportNames, name);
    if (found != std::end(kNetworkTransportNames)) {
      endpoint.network = static_cast<NetworkTransport>(found - kNetworkTransportNames);
    }
  }
  return endpoints;
}

// From what plait/bootstrap/transports/handshake.py has made. The first context comes with it.
ReservationHandle open_pool(int rank, nb::handle made, const std::string& status_socket) {
  std::vector<Descriptor> listeners, control_sockets;
  for (nb::handle fd : made.attr("listeners")) listeners.push_back(duplicate(fd));
  for (nb::handle record : made.attr("endpoints")) {
    control_sockets.push_back(duplicate(record.attr("control_socket")));
  }
  const auto secret = nb::cast<nb::bytes>(made.attr("key"));
  Key key{};
  std::memcpy(key.data(), secret.c_str(), std::min(secret.size(), sizeof key));
  auto connections =
      std::make_unique<ConnectionPool>(rank, read_endpoints(made.attr("endpoints")), key,
                                       std::move(listeners), share_fabric(made.attr("fabric")));
  return ReservationHandle(
      std::make_shared<Pool>(std::move(connections), std::move(control_sockets), status_socket));
}

nb::object reserve(const PoolHandle& handle) {
  std::shared_ptr<Pool> pool = handle.lock();
  return pool ? nb::cast(ReservationHandle(std::move(pool))) : nb::none();
}

}  // namespace

Descriptor duplicate(nb::handle fd) {
  if (fd.is_none()) return {};
  Descriptor copy(fcntl(nb::cast<int>(fd), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("keep a file descriptor");
  return copy;
}

Reservation take_reservation(nb::handle object) {
  auto& handle = nb::cast<ReservationHandle&>(object);
  Reservation taken = std::move(handle.get());
  handle.cancel();
  return taken;
}

void define_pool(nb::module_& module) {
  nb::class_<PoolHandle>(module, "Pool")
      .def("reserve", reserve)
      .def_prop_ro("is_open", [](const PoolHandle& self) { return self.lock() != nullptr; })
      .def_prop_ro("is_suspect", [](const PoolHandle& self) {
        const std::shared_ptr<Pool> pool = self.lock();
        return !pool || pool->connections->is_suspect;
      });
  nb::class_<ReservationHandle>(module, "Reservation")
      .def_prop_ro("pool",
                   [](const ReservationHandle& self) { return PoolHandle{self.get().pool}; })
      .def_prop_ro("context",
                   [](const ReservationHandle& self) {
                     const ContextId id = self.get().context->id;
                     return std::pair(id.number, id.record);
                   })
      .def("cancel", &ReservationHandle::cancel);
  module.def("open_pool", open_pool);
  module.def("first_control_peers", first_control_peers);
  module.def("segment_bytes",
             [](std::size_t processes, std::size_t buffer_bytes, std::size_t fifos) {
               return whole_pages(record_bytes(processes)) + fifos * fifo_bytes(buffer_bytes);
             });
}

}  // namespace plait
