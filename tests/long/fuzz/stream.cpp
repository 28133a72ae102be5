// Two ranks run plans and exchange p2p messages over TCP, and the fuzzer alters what rank 0 reads.
//
// A peer that says what a real one would, but for a few bytes, gets further than random bytes do.

#include <sys/socket.h>

#include <deque>

#include "engine/connect.h"
#include "engine/p2p_engine.h"
#include "engine/plan_executor.h"
#include "tests/long/fuzz/input.h"
#include "tests/long/sanitizers/calls.h"

namespace plait::testing {

namespace {

// The data sockets on which rank 1 sends to rank 0, and the other that p2p messages need.
constexpr unsigned kDataSockets[] = {0, kP2pSockets + 1, kP2pSockets};

// In words: empty, short, beyond a read ahead, and beyond an eager message or a slice.
constexpr std::size_t kLengths[] = {0, 1, 7, 16, 40, 300, 2100, 4200};

// Changes one message, and keeps its payload as long as its header says.
void alter_message(std::string& bytes, Input& input) {
  std::size_t at = 0;
  WireHeader wire{};
  Header& header = wire.header;
  for (unsigned skip = input.below(4);; at += sizeof wire + header.length) {
    wire = Input(std::string_view(bytes).substr(at)).as<WireHeader>();
    if (!skip-- || at + sizeof wire + header.length >= bytes.size()) break;
  }
  const std::size_t before = sizeof wire + header.length;
  std::string payload = bytes.substr(std::min(at + sizeof wire, bytes.size()), header.length);
  switch (input.below(5)) {
    case 0:
      header.digest ^= std::uint64_t{input.below(8)} << 61;  // The kind of a p2p message.
      break;
    case 1:
      header.sequence = input.below(8);
      break;
    case 2:
      header.extent = 4 * kLengths[input.below(std::size(kLengths))];
      break;
    case 3:
      wire.context = input.below(4);
      break;
    default:
      header.length = 4 * kLengths[input.below(std::size(kLengths))];
  }
  payload.resize(std::min<std::size_t>(header.length, 1 << 15));
  bytes.replace(at, before, std::string(reinterpret_cast<char*>(&wire), sizeof wire) + payload);
}

void alter(std::string& bytes, Input& input) {
  const unsigned choice = input.below(8);
  if (choice < 3) return alter_message(bytes, input);
  if (choice == 3) return void(bytes += bytes);
  const std::size_t at = input.as<std::uint16_t>() % (bytes.size() + 1);
  if (choice == 4) return void(bytes.insert(at, input.piece()));
  if (choice == 5) return void(bytes.erase(at, input.as<std::uint16_t>()));
  const std::string_view replacement = input.take(1 + input.below(8));
  bytes.replace(at, replacement.size(), replacement);
}

struct Party {
  Party(World& world, int rank)
      : pool(connect_sites(world.script, world.sites, rank)),
        connections(make_connections(world.script, *pool)),
        idle(*pool),
        p2p(*connections, Settings{},
            [](Request& request) { request.state = Request::State::done; }) {}

  const PeerSocket& data_socket(unsigned number) {
    return pool->connector.socket_for(1 - connections->rank, number);
  }
  bool busy() const { return collective && !executor.finished(); }

  // The exceptions are those that the progress engine takes for a verdict.
  bool advance() try {
    if (stopped) return false;
    const bool moved = connections->flush() | p2p.advance(true) | (busy() && executor.advance());
    std::vector<Endpoint*> blockers;
    if (busy()) executor.find_blockers(blockers);
    p2p.find_blockers(blockers);
    p2p.departed_peers(nullptr);
    return moved;
  } catch (const Disagreement&) {
    return stopped = true;
  } catch (const MessageMismatch&) {
    return stopped = true;
  } catch (const std::runtime_error&) {
    return stopped = true;
  }

  void start(Request::Kind kind, int peer, std::uint32_t tag, std::size_t words) try {
    if (stopped) return;
    p2p.start(messages.emplace_back(kind, peer, tag, words, 1 + tag % 2).request);
  } catch (const MessageMismatch&) {
    stopped = true;
  }

  const std::unique_ptr<ConnectionPool> pool;
  const std::unique_ptr<Connections> connections;
  Context idle;  // Altered messages may be set aside for it.
  PlanExecutor executor{Settings{}};
  P2pEngine p2p;
  std::optional<Collective> collective;
  std::deque<Message> messages;
  bool stopped = false;
};

class Conversation {
 public:
  explicit Conversation(World& world) : world_(world), parties_{{world, 0}, {world, 1}} {
    for (unsigned number : kDataSockets) parties_[0].pool->connector.connect(1, number);
    for (unsigned number : kDataSockets) {
      while (parties_[0].data_socket(number).state() != PeerSocket::State::open) {
        for (Party& party : parties_) party.pool->connector.serve();
      }
      for (Party& party : parties_) never_linger(party.data_socket(number).fd);
    }
  }

  void step(Input& input) {
    Party& party = parties_[input.below(2)];
    switch (input.below(8)) {
      case 0:
        return start_collective(input);
      case 1:
      case 2:
        return start_p2p(party, input);
      case 3:
        return party.p2p.leave(calls_);
      case 4:
        return tamper(input);
      default:
        party.advance();
    }
  }

  void finish() {
    while (parties_[0].advance() | parties_[1].advance()) {
    }
    for (Party& party : parties_) {
      check_collective(party);
      for (const Message& message : party.messages) {
        const Request& request = message.request;
        if (request.kind != Request::Kind::receive || !request.ended()) continue;
        check(request.transferred == request.output.bytes, "a receive ends only once it is full");
        check(tampered_ || message.is_right(), "a message arrives as it was sent");
      }
    }
  }

 private:
  static int other(const Party& party) { return 1 - party.connections->rank; }

  void check_collective(const Party& party) const {
    if (tampered_ || !party.collective || party.busy()) return;
    check(party.collective->is_right(), "a collective that nobody has disturbed is right");
  }

  void start_collective(Input& input) {
    const unsigned index = input.below(world_.script.exercises[0].size());
    const std::size_t words = kLengths[input.below(std::size(kLengths))];
    const Storage storage{nullptr, 1 + input.below(2), input.below(2) == 1};
    for (const Party& party : parties_) {
      if (party.busy() || !party.connections->backlog.empty()) return;
    }
    ++calls_;
    for (Party& party : parties_) {
      check_collective(party);
      const int rank = party.connections->rank;
      Exercise& exercise = world_.script.exercises[rank][index];
      connect(exercise.plan, *party.connections);
      Request& request = party.collective.emplace(exercise, rank, words, calls_, storage).request;
      request.sequence = calls_;
      party.executor.start(request);
    }
  }

  // A send, a receive, or both ends of one message.
  void start_p2p(Party& sender, Input& input) {
    const unsigned ends = input.below(4), tag = input.below(4);
    const std::size_t words = kLengths[input.below(std::size(kLengths))];
    if (ends != 1) sender.start(Request::Kind::send, other(sender), tag, words);
    const int source = input.below(2) ? sender.connections->rank : -1;
    if (ends != 2) parties_[other(sender)].start(Request::Kind::receive, source, tag, words);
  }

  // Takes back what rank 0 has not read yet, and sends it again with a change.
  void tamper(Input& input) {
    const unsigned number = kDataSockets[input.below(2)];
    const Descriptor& from = parties_[1].data_socket(number).fd;
    parties_[1].advance();
    std::string bytes = drain(parties_[0].data_socket(number).fd);
    alter(bytes, input);
    tampered_ = true;
    send(from.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (input.below(8) == 7) shutdown(from.get(), SHUT_WR);
  }

  World& world_;
  Party parties_[2];
  std::uint64_t calls_ = 0;
  bool tampered_ = false;
};

}  // namespace

void fuzz_stream(Input& input, World& world) {
  Conversation conversation(world);
  for (int turn = 0; input && turn < 64; ++turn) conversation.step(input);
  conversation.finish();
}

}  // namespace plait::testing
