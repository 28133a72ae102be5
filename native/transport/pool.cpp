#include "transport/pool.h"

#include "transport/fabric/fabric.h"

namespace plait {

namespace {

std::vector<Address> addresses(const std::vector<PeerEndpoint>& endpoints) {
  std::vector<Address> found;
  for (const PeerEndpoint& endpoint : endpoints) found.push_back(endpoint.address);
  return found;
}

}  // namespace

ConnectionPool::ConnectionPool(int process, std::vector<PeerEndpoint> peers, const Key& key,
                               TcpSetup tcp, std::shared_ptr<Fabric> shared)
    : process(process),
      endpoints(std::move(peers)),
      fabric(std::move(shared)),
      sleepers(own().eventfd),
      arena(own()),
      heap_space(std::make_shared<HeapSpace>(own().memory, arena.end)),
      connector(process, key, addresses(endpoints), std::move(tcp)),
      sockets(connector, contexts, !endpoints[process].address.empty()) {
  if (fabric) fabric->serve(&contexts);
}

ConnectionPool::~ConnectionPool() {
  if (fabric) fabric->serve(nullptr);
}

void ConnectionPool::note_departure(int peer) {
  const PeerEndpoint& endpoint = endpoints[peer];
  if (endpoint.network == NetworkTransport::fabric) fabric->forget(peer);
  if (!endpoint.segment) return;
  endpoint.segment->has_left = true;
  arena.collect(*endpoint.segment);
}

Context::Context(ConnectionPool& pool, std::uint64_t record)
    : pool(pool),
      status(pool.own().status(record)),
      doorbell(status.armed, pool.own().eventfd),
      id{pool.contexts.add(doorbell), record} {
  status.heap.store(pool.arena.end, std::memory_order_relaxed);
  status.issued.store(0, std::memory_order_relaxed);
}

void Context::stop() {
  if (!pool.contexts.remove(id.number)) return;
  // The fence keeps this store ahead of the caller's next writes to the arrays that it has lent.
  status.aborted.store(id.number, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  pool.sockets.close(id.number);
  if (pool.fabric) pool.fabric->close(id.number);
}

void Context::close() {
  stop();
  // A later context may have the record by now.
  if (status.closed.load(std::memory_order_relaxed) >= id.number) return;
  status.closed.store(id.number, std::memory_order_release);
  pool.heap_space->note_closing();
}

}  // namespace plait
