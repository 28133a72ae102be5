// One TcpConnector connects to another by way of the fuzzer, which may alter what each hears.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/long/fuzz/input.h"

namespace plait::testing {

namespace {

// One side's socket, with what that side has said and has been told.
struct Side {
  Descriptor socket;
  std::string said, told;
};

Descriptor connect_to(const Site& site) {
  Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, htons(site.port), {htonl(INADDR_LOOPBACK)}};
  never_linger(client);
  check(!connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
        "a listener takes a connection");
  return client;
}

Descriptor accept_at(const Site& site) {
  Descriptor server(accept(site.listener, nullptr, nullptr));
  if (server) never_linger(server);
  return server;
}

void tell(Side& side, std::string_view bytes) {
  side.told += bytes;
  send(side.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// A hello ends with its proof. One that was never said, the fuzzer may still learn by watching
// comparisons.
void check_proof(const PeerSocket& socket, std::string_view said, std::string_view told) {
  if (socket.state() != PeerSocket::State::open || said.empty()) return;
  const std::size_t proof = said.size() - sizeof(std::uint64_t);
  check(told.size() >= said.size() && told.substr(proof).starts_with(said.substr(proof)),
        "only its proof opens a socket");
}

}  // namespace

void fuzz_hello(Input& input, World& world) {
  static const Site relay = make_sites(world.script)[0];
  const int initiator = input.below(2), other = 1 - initiator;
  const unsigned number = input.below(kControlSocket + 1);
  std::vector<Site> diverted = world.sites;
  diverted[other].port = relay.port;
  const std::unique_ptr<ConnectionPool> connections[] = {
      connect_sites(world.script, diverted, initiator),
      connect_sites(world.script, world.sites, other)};
  TcpConnector &client = connections[0]->connector, &server = connections[1]->connector;
  client.connect(other, number);
  client.serve();
  Side sides[] = {{accept_at(relay)}, {connect_to(world.sites[other])}};

  std::vector<Descriptor> strangers;
  for (int turn = 0; input && turn < 32; ++turn) {
    const unsigned choice = input.below(12);
    Side &to = sides[choice % 2], &from = sides[1 - choice % 2];
    from.said += drain(from.socket);
    std::string unheard = from.said.substr(std::min(to.told.size(), from.said.size()));
    switch (choice / 2) {
      case 0:
        tell(to, unheard);
        break;
      case 1:
        tell(to, unheard.substr(0, input.below(32)));
        break;
      case 2:
        for (char& byte : unheard) byte ^= input.as<char>();
        tell(to, unheard);
        break;
      case 3:
        tell(to, input.piece());
        break;
      case 4:
        to.socket.reset();
        break;
      default:
        // With too little for a hello, they stay until there is no room for them.
        for (unsigned count = input.below(40); count-- && strangers.size() < 80; server.serve()) {
          send(strangers.emplace_back(connect_to(world.sites[other])).get(), "?", 1, MSG_NOSIGNAL);
        }
    }
    client.serve();
    server.serve();
  }

  for (Side& side : sides) side.said += drain(side.socket);
  check_proof(server.socket_for(initiator, number), sides[0].said, sides[1].told);
  check_proof(client.socket_for(other, number), sides[1].said, sides[0].told);
  for (const Site* site : {&relay, &std::as_const(world.sites[other])}) {
    while (accept_at(*site)) {  // The next input must find the listeners empty.
    }
  }
}

}  // namespace plait::testing
