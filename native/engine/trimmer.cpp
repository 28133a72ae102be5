#include "engine/trimmer.h"

#include <algorithm>
#include <utility>

namespace plait {

namespace {

constexpr std::size_t kBudget = 32 << 20;

}  // namespace

void Trimmer::note(Client& client, std::size_t bytes) {
  std::lock_guard lock(mutex_);
  forget(client);
  if (const auto before = std::exchange(client.trims_before_, std::nullopt)) {
    // Sparing so many would have saved it from faulting its pages in again.
    const std::size_t cycle = clients_.size() + (trims_ - *before);
    if (cycle <= kMostSpared) spared_ = std::max(spared_, cycle), cycle_seen_at_ = trims_;
  }
  if (trims_ - cycle_seen_at_ > kMostSpared) spared_ = kFewestSpared;
  client.place_ = clients_.insert(clients_.end(), &client);
  bytes_ += client.bytes_ = bytes;
  auto next = clients_.begin();
  for (std::size_t left = clients_.size(); left > spared_ && bytes_ > kBudget; --left) {
    Client& oldest = **next++;
    if (!oldest.try_trim()) continue;
    forget(oldest);
    oldest.trims_before_ = trims_++;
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
