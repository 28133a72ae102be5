#include "tests/long/sanitizers/sites.h"

#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

namespace plait::testing {

namespace {

Site make_site(std::size_t bytes) {
  Site site{memfd_create("plait", 0), eventfd(0, EFD_NONBLOCK),
            socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), 0};
  check(!ftruncate(site.memory, bytes), "a segment can be made");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  check(!bind(site.listener, generic, length) && !listen(site.listener, SOMAXCONN) &&
            !getsockname(site.listener, generic, &length),
        "a rank can listen on loopback");
  site.port = ntohs(address.sin_port);
  return site;
}

}  // namespace

std::vector<Site> make_sites(const Script& script) {
  const Layout layout{script.size(), script.buffer_bytes};
  std::vector<Site> sites(script.size());
  for (Site& site : sites) site = make_site(layout.inbox(layout.max_inboxes()));
  return sites;
}

std::unique_ptr<Connections> make_connections(const Script& script, const std::vector<Site>& sites,
                                              int rank) {
  std::vector<PeerEndpoint> endpoints(script.size());
  for (int peer = 0; peer < script.size(); ++peer) {
    const Site& site = sites[peer];
    endpoints[peer].address = {{"127.0.0.1", site.port}};
    if (script.hosts[peer] != script.hosts[rank]) continue;
    endpoints[peer].segment = std::make_unique<Segment>(
        Layout{script.size(), script.buffer_bytes}, Descriptor(dup(site.memory)),
        Descriptor(dup(site.doorbell)), getpid(), site.uses_cma);
  }
  std::vector<Descriptor> listeners;
  listeners.emplace_back(dup(sites[rank].listener));
  return std::make_unique<Connections>(rank, std::move(endpoints), kKey, std::move(listeners),
                                       nullptr);
}

std::unique_ptr<Engine> make_engine(std::unique_ptr<Connections> connections,
                                    const std::vector<int>& control_sockets, Duration timeout,
                                    bool oversubscribed, std::string status_socket) {
  std::vector<Descriptor> sockets;
  for (int fd : control_sockets) sockets.emplace_back(fd);
  Settings settings{};
  settings.timeout = timeout;
  settings.oversubscribed = oversubscribed;
  settings.control.status_socket = std::move(status_socket);
  settings.first_sequence = 1;
  return std::make_unique<Engine>(std::move(connections), std::move(sockets), settings);
}

}  // namespace plait::testing
