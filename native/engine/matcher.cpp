#include "engine/matcher.h"

namespace plait {

namespace {

auto earliest(auto& index, Pattern pattern) {
  const auto found = index.lower_bound({pattern, 0});
  return found != index.end() && found->first.first == pattern ? found : index.end();
}

}  // namespace

void PostedReceives::add(Request& receive) {
  if (latest_) earlier_.emplace(std::pair(Pattern::of(*latest_), ++added_), latest_);
  latest_ = &receive;
}

Request* PostedReceives::take(Pattern message) {
  if (!earlier_.empty()) {
    auto first = earlier_.end();
    for (const Pattern pattern : message.fitting()) {
      const auto found = earliest(earlier_, pattern);
      if (found == earlier_.end()) continue;
      if (first == earlier_.end() || found->first.second < first->first.second) first = found;
    }
    if (first != earlier_.end()) return earlier_.extract(first).mapped();
  }
  return latest_ && message.fits(*latest_) ? std::exchange(latest_, nullptr) : nullptr;
}

std::vector<Request*> PostedReceives::take_all() {
  std::vector<Request*> receives;
  for (const auto& [key, receive] : std::exchange(earlier_, {})) receives.push_back(receive);
  if (latest_) receives.push_back(std::exchange(latest_, nullptr));
  return receives;
}

void UnexpectedMessages::add(Message message) {
  message.number = ++added_;
  const auto before = std::exchange(latest_, messages_.insert(messages_.end(), std::move(message)));
  if (!before) return;
  for (const Pattern pattern : (*before)->pattern.fitting()) {
    index_.emplace(std::pair(pattern, (*before)->number), *before);
  }
}

std::optional<UnexpectedMessages::Place> UnexpectedMessages::find(const Request& receive) const {
  const auto found = earliest(index_, Pattern::of(receive));
  if (found != index_.end()) return found->second;
  return latest_ && (*latest_)->pattern.fits(receive) ? latest_ : std::nullopt;
}

void UnexpectedMessages::remove(Place place) {
  if (place == latest_) {
    latest_.reset();
  } else {
    for (const Pattern pattern : place->pattern.fitting()) index_.erase({pattern, place->number});
  }
  messages_.erase(place);
}

}  // namespace plait
