#include "tests/long/sanitizers/sites.h"

#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace plait::testing {

namespace {

constexpr std::size_t kArenaBytes = 256 << 20;

Site make_site(std::size_t bytes) {
  Site site{memfd_create("plait", 0), eventfd(0, EFD_NONBLOCK),
            socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), 0};
  check(!ftruncate(site.memory, bytes), "a segment can be made");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int on = 1;
  check(!setsockopt(site.reservation, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) &&
            !bind(site.reservation, generic, length) &&
            !getsockname(site.reservation, generic, &length),
        "a port can be reserved");
  site.port = ntohs(address.sin_port);
  return site;
}

}  // namespace

Token site_token() {
  Token token{};
  std::ranges::copy(kTokenPrefix, token.begin());
  return token;
}

std::shared_ptr<Destination> listen_at(const Site& site) {
  return std::make_shared<Destination>(std::vector<std::string>{"127.0.0.1"},
                                       std::vector{site.port}, SOMAXCONN);
}

std::vector<Site> make_sites(const Script& script) {
  std::vector<Site> sites(script.size());
  for (Site& site : sites) site = make_site(kArenaBytes);
  return sites;
}

std::unique_ptr<ConnectionPool> connect_sites(const Script& script, const std::vector<Site>& sites,
                                              int rank) {
  std::vector<PeerEndpoint> endpoints(script.size());
  const std::size_t locals = std::ranges::count(script.hosts, script.hosts[rank]);
  for (int peer = 0, index = 0; peer < script.size(); ++peer) {
    const Site& site = sites[peer];
    endpoints[peer].address = {{"127.0.0.1", site.port, site_token()}};
    if (script.hosts[peer] != script.hosts[rank]) continue;
    endpoints[peer].segment =
        std::make_unique<Segment>(Descriptor(dup(site.memory)), Descriptor(dup(site.doorbell)),
                                  getpid(), site.uses_cma, index++, locals);
  }
  TcpSetup tcp{listen_at(sites[rank]), {}};
  tcp.destination->expect(site_token());
  if (sites[rank].encrypts) tcp.tls_key = TlsKey{3};
  return std::make_unique<ConnectionPool>(rank, std::move(endpoints), kKey, std::move(tcp),
                                          nullptr);
}

std::shared_ptr<Pool> make_pool(std::unique_ptr<ConnectionPool> connections,
                                const std::vector<int>& control_sockets,
                                const std::string& status_socket) {
  std::vector<Stream> sockets;
  for (int fd : control_sockets) sockets.emplace_back(Descriptor(fd));
  return std::make_shared<Pool>(std::move(connections), std::move(sockets), status_socket);
}

std::unique_ptr<Connections> make_connections(const Script& script, ConnectionPool& pool) {
  auto context = std::make_unique<Context>(pool);
  std::vector<Member> members;
  for (int peer = 0; peer < script.size(); ++peer) members.push_back({peer, context->id});
  return std::make_unique<Connections>(std::move(context), pool.process, std::move(members),
                                       script.buffer_bytes);
}

std::unique_ptr<Engine> make_engine(std::shared_ptr<Pool> pool,
                                    std::unique_ptr<Connections> connections, Duration timeout,
                                    bool oversubscribed) {
  Settings settings{};
  settings.timeout = timeout;
  settings.oversubscribed = oversubscribed;
  settings.first_sequence = 1;
  settings.workers = &pool->workers;
  return std::make_unique<Engine>(std::move(pool), std::move(connections), settings);
}

}  // namespace plait::testing
