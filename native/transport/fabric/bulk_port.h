// Connections of libfabric that carry long payloads from one array into another.
//
// Each is a connected endpoint, which on verbs is a queue pair: a send goes straight into the
// receive that is posted for it. So no array is ever open to remote reads or writes. And closing a
// connection stops its transfer at once, without harm to any other, which no operation on a shared
// endpoint can promise.
#pragma once

#include <array>
#include <functional>

#include "transport/fabric/port.h"

struct fid_mr;

namespace plait {

using Region = std::shared_ptr<fid_mr>;

// What a receiver needs in order to connect to a sender, once.
struct Invitation {
  std::uint64_t token;  // Random.
  std::array<char, 120> address;
};

// It has one direction, and one transfer at a time. Once it has been destroyed, neither the device
// nor the provider touches that transfer's memory.
class BulkConnection {
 public:
  enum class State { connecting, idle, busy, failed };

  virtual ~BulkConnection() = default;

  // It does not stay `connecting` for long, and `failed` is final.
  virtual State state() const = 0;
  bool has_failed() const { return state() == State::failed; }

  // These two need it to be idle. It is idle again once exactly so many bytes have arrived.
  virtual void send(const std::byte* data, std::size_t bytes, Region) = 0;
  virtual void receive(std::byte* data, std::size_t bytes, Region) = 0;
};

// One thread at a time may use it and its connections. They and its regions must not outlive it.
class BulkPort {
 public:
  // Called by `progress` when a connection's state has changed.
  using Notify = std::function<void()>;

  virtual ~BulkPort() = default;

  // The sender's end and the receiver's.
  virtual std::unique_ptr<BulkConnection> invite(Invitation&, Notify) = 0;
  virtual std::unique_ptr<BulkConnection> connect(const Invitation&, Notify) = 0;

  // Registers memory for sending and receiving. Null if that is refused.
  virtual Region enrol(void* data, std::size_t bytes) = 0;

  // As FabricPort's. `progress` returns whether anything has changed.
  virtual bool progress() = 0;
  virtual FabricPort::Sleep prepare_sleep() = 0;
  virtual int descriptor() const = 0;
};

// On the offer's device and address. Throws if the provider has no such connections, or if it is
// not safe to register a program's memory with it.
std::unique_ptr<BulkPort> open_bulk_port(const Offer&);

}  // namespace plait
