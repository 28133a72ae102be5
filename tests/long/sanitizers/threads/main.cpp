// threads SCRIPT SCENARIO WEAKENED LIBRARY...
//
// Runs a scenario with a thread for each rank. ThreadSanitizer takes any lock that two ranks share
// for an order between them, which would hide their races. So each rank loads a copy of the engine,
// with a control thread and mutexes of its own, as a process would. With ENCRYPT in the
// environment, TCP has TLS. OpenSSL is then shared, and its locks do order the ranks.

#include <dlfcn.h>
#include <sys/socket.h>

#include <cstdlib>
#include <thread>

#include "tests/long/sanitizers/threads/memory.h"
#include "tests/long/sanitizers/threads/rank.h"

using namespace plait::testing;

namespace {

// Within a host and between neighbours, so that the others must connect on first use.
std::vector<std::vector<int>> make_control_sockets(const Script& script) {
  std::vector control_sockets(script.size(), std::vector(script.size(), -1));
  for (int a = 0; a < script.size(); ++a) {
    for (int b = a + 1; b < script.size(); ++b) {
      if (script.hosts[a] != script.hosts[b] && b != a + 1) continue;
      int ends[2];
      check(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "a control socket can be made");
      control_sockets[a][b] = ends[0];
      control_sockets[b][a] = ends[1];
    }
  }
  return control_sockets;
}

}  // namespace

int main(int count, char** arguments) {
  check(count > 4, "there are enough arguments");
  const Script script = read_script(arguments[1]);
  check(count == 4 + script.size(), "there is a library for each rank");
  std::vector<Site> sites = make_sites(script);
  for (int rank = 0; rank < script.size(); rank += 2) sites[rank].uses_cma = true;
  for (Site& site : sites) site.encrypts = std::getenv("ENCRYPT");
  map_once(script, sites);
  weaken(arguments[3]);
  const std::vector<std::vector<int>> control_sockets = make_control_sockets(script);

  std::vector<decltype(&plait_rank)> entries;
  for (int rank = 0; rank < script.size(); ++rank) {
    void* library = dlopen(arguments[4 + rank], RTLD_NOW | RTLD_LOCAL);
    check(library, library ? "" : dlerror());
    entries.push_back(reinterpret_cast<decltype(&plait_rank)>(dlsym(library, "plait_rank")));
  }
  std::atomic<int> arrivals = 0, listening = 0;
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < script.size(); ++rank) {
    ranks.emplace_back(entries[rank], Launch{arguments[1], arguments[2], rank, sites,
                                             control_sockets[rank], &arrivals, &listening});
  }
}
