// The fuzz target for all that the engine reads from a network. wire.py runs it.

#include <sys/socket.h>

#include <cstdlib>
#include <map>

#include "tests/long/fuzz/input.h"

using namespace plait::testing;

namespace {

const std::map<std::string_view, void (*)(Input&, World&)> kParsers = {
    {"frames", fuzz_frames}, {"control", fuzz_control_socket}, {"hello", fuzz_hello},
    {"stream", fuzz_stream}, {"packets", fuzz_packets},
};

const char* setting(const char* name) {
  const char* value = std::getenv(name);
  check(value, std::string(name) + " is set");
  return value;
}

}  // namespace

void plait::testing::never_linger(const Descriptor& socket) {
  const linger at_once{1, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

std::string plait::testing::drain(const Descriptor& socket) {
  std::string bytes;
  static char piece[1 << 16];
  for (ssize_t count; (count = recv(socket.get(), piece, sizeof piece, MSG_DONTWAIT)) > 0;) {
    bytes.append(piece, count);
  }
  return bytes;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const auto parser = kParsers.at(setting("FUZZ_PARSER"));
  static World world = [] {
    Script script = read_script(setting("FUZZ_SCRIPT"));
    std::vector<Site> sites = make_sites(script);
    return World{std::move(script), std::move(sites)};
  }();
  // Or every input would start and end the listeners' thread.
  static const std::shared_ptr<plait::Destination> kept[] = {listen_at(world.sites[0]),
                                                             listen_at(world.sites[1])};
  Input input({data, size});
  parser(input, world);
  return 0;
}
