// A pool's data sockets.
#pragma once

#include "transport/tcp/reader.h"
#include "transport/tcp/writer.h"

namespace plait {

struct DataSocket {
  DataSocket(PeerSocket& socket, const OpenContexts& contexts, Pipes& pipes, const Notify& notify)
      : socket(socket), reader(socket, contexts, notify), writer(socket, pipes, notify) {}

  PeerSocket& socket;
  SocketReader reader;
  SocketWriter writer;
};

// Any thread may use it.
class DataSockets {
 public:
  DataSockets(TcpConnector& connector, const OpenContexts& contexts)
      : connector(connector), contexts_(contexts) {}

  // It lasts as long as this does, and opens on its first send.
  DataSocket& get(int process, unsigned number);

  // See SocketReader::close.
  void close(std::uint64_t context);

  // For the control thread, which `on_notice` must wake.
  std::vector<std::pair<int, FlowNotice>> take_notices();
  void obey(int process, const FlowNotice&);
  std::function<void()> on_notice;

  // Before the sockets close, and while the control thread still serves.
  void linger();

  TcpConnector& connector;

 private:
  std::vector<DataSocket*> all();

  const OpenContexts& contexts_;
  Pipes pipes_;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, DataSocket> sockets_;
  std::mutex notices_mutex_;
  std::vector<std::pair<int, FlowNotice>> notices_;
};

}  // namespace plait
