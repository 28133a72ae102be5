#include "engine/trimmer.h"

#include <utility>

namespace plait {

namespace {

constexpr std::size_t kBudget = 32 << 20;

// However much they hold. A training step uses about so many groups in turn.
constexpr std::size_t kAlwaysKept = 8;

}  // namespace

void Trimmer::note(Client& client, std::size_t bytes) {
  std::lock_guard lock(mutex_);
  forget(client);
  client.place_ = clients_.insert(clients_.end(), &client);
  bytes_ += client.bytes_ = bytes;
  auto next = clients_.begin();
  for (std::size_t left = clients_.size(); left > kAlwaysKept && bytes_ > kBudget; --left) {
    Client& oldest = **next++;
    if (oldest.try_trim()) forget(oldest);
  }
}

void Trimmer::remove(Client& client) {
  std::lock_guard lock(mutex_);
  forget(client);
}

void Trimmer::forget(Client& client) {
  if (client.place_) clients_.erase(*std::exchange(client.place_, std::nullopt));
  bytes_ -= std::exchange(client.bytes_, 0);
}

}  // namespace plait
