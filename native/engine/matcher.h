// Pairs receives with messages. Each gets the earliest of the other kind that fits it.
#pragma once

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "engine/request.h"

namespace plait {

// The sender and the tag of a message, or those that a receive asks for.
struct Pattern {
  static constexpr int kAnySender = -1;
  static constexpr std::uint64_t kAnyTag = -1;

  static Pattern of(const Request& receive) {
    return {receive.peer, receive.any_tag ? kAnyTag : receive.tag};
  }

  // For a message: the patterns of the receives that it fits. Some may be the same.
  std::array<Pattern, 4> fitting() const {
    const std::uint64_t any = tag < kFirstOwnTag ? kAnyTag : tag;
    return {*this, {kAnySender, tag}, {sender, any}, {kAnySender, any}};
  }
  bool fits(const Request& receive) const { return std::ranges::count(fitting(), of(receive)); }

  auto operator<=>(const Pattern&) const = default;

  int sender;
  std::uint64_t tag;
};

// Values by pattern, and within a pattern by their number in the order of arrival.
template <typename Value>
using PatternIndex = std::map<std::pair<Pattern, std::uint64_t>, Value>;

// The receives that no message has matched yet.
class PostedReceives {
 public:
  void add(Request&);

  // Removes and returns the earliest that the message fits, or null.
  Request* take(Pattern message);

  std::vector<Request*> take_all();

 private:
  // Most programs post one at a time, and then never allocate.
  Request* latest_ = nullptr;
  PatternIndex<Request*> earlier_;
  std::uint64_t added_ = 0;
};

// The messages that have arrived before their receives, in that order.
class UnexpectedMessages {
 public:
  struct Message {
    Pattern pattern;
    Header header;
    std::vector<std::byte> payload;
    std::uint64_t number = 0;
  };
  using Place = std::list<Message>::const_iterator;

  void add(Message);
  std::optional<Place> find(const Request& receive) const;
  void remove(Place);

  Place begin() const { return messages_.begin(); }
  Place end() const { return messages_.end(); }

 private:
  std::list<Message> messages_;
  // Has each message under all the patterns that it fits, but for the latest, which a receive is
  // likely to take at once.
  PatternIndex<Place> index_;
  std::optional<Place> latest_;
  std::uint64_t added_ = 0;
};

}  // namespace plait
