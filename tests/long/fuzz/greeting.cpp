// A switchboard dials another by way of the fuzzer, which may alter what each hears.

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

Descriptor call(const Site& site) {
  Descriptor caller(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, htons(site.port), {htonl(INADDR_LOOPBACK)}};
  never_linger(caller);
  check(!connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
        "a listener takes a call");
  return caller;
}

Descriptor answer(const Site& site) {
  Descriptor callee(accept(site.listener, nullptr, nullptr));
  if (callee) never_linger(callee);
  return callee;
}

void tell(Side& side, std::string_view bytes) {
  side.told += bytes;
  send(side.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// A greeting ends with its proof. One that was never said, the fuzzer may still learn by watching
// comparisons.
void check_proof(const Line& line, std::string_view said, std::string_view told) {
  if (line.state() != Line::State::open || said.empty()) return;
  const std::size_t proof = said.size() - sizeof(std::uint64_t);
  check(told.size() >= said.size() && told.substr(proof).starts_with(said.substr(proof)),
        "only its proof opens a line");
}

}  // namespace

void fuzz_greeting(Input& input, World& world) {
  static const Site relay = make_sites(world.script)[0];
  const int dialler = input.below(2), other = 1 - dialler;
  const unsigned number = input.below(kLinkLine + 1);
  std::vector<Site> diverted = world.sites;
  diverted[other].port = relay.port;
  const std::unique_ptr<Wiring> wirings[] = {make_wiring(world.script, diverted, dialler),
                                             make_wiring(world.script, world.sites, other)};
  Switchboard &caller = wirings[0]->switchboard, &callee = wirings[1]->switchboard;
  caller.dial(other, number);
  caller.serve();
  Side sides[] = {{answer(relay)}, {call(world.sites[other])}};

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
        // With too little for a greeting, they stay until there is no room for them.
        for (unsigned count = input.below(40); count-- && strangers.size() < 80; callee.serve()) {
          send(strangers.emplace_back(call(world.sites[other])).get(), "?", 1, MSG_NOSIGNAL);
        }
    }
    caller.serve();
    callee.serve();
  }

  for (Side& side : sides) side.said += drain(side.socket);
  check_proof(callee.line(dialler, number), sides[0].said, sides[1].told);
  check_proof(caller.line(other, number), sides[1].said, sides[0].told);
  for (const Site* site : {&relay, &std::as_const(world.sites[other])}) {
    while (answer(*site)) {  // The next input must find the listeners empty.
    }
  }
}

}  // namespace plait::testing
