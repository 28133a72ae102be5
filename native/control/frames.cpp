#include "control/frames.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace plait {

namespace {

constexpr std::uint32_t kLongestFrame = 16 << 20;

// One list of fields serves both directions. Numbers are little-endian, as on every platform.
void fields(auto& visit, Probe& probe) { visit(probe.subject); }
void fields(auto& visit, Report& report) { visit(report.record), visit(report.status); }
void fields(auto& visit, SentCount& count) { visit(count.channel), visit(count.messages); }
void fields(auto& visit, Goodbye& goodbye) {
  visit(goodbye.records), visit(goodbye.status), visit(goodbye.sent), visit(goodbye.is_belated);
}
void fields(auto& visit, FlowNotice& notice) {
  visit(notice.kind), visit(notice.socket), visit(notice.context);
}
void fields(auto& visit, Listing& listing) { visit(listing.entries); }
void fields(auto& visit, ListingEntry& entry) {
  visit(entry.context), visit(entry.size), visit(entry.first_process), visit(entry.first_context);
  visit(entry.processes), visit(entry.ranks);
}
void fields(auto& visit, FailureCause& cause) {
  visit.ranks(cause.ranks), visit(cause.detail), visit(cause.silent);
}
void fields(auto& visit, ControlMessage& message) { visit(message.text); }

void fields(auto& visit, Record& record) {
  visit(record.subject), visit(record.digest), visit(record.call);
}

void fields(auto& visit, RankStatus& at) {
  visit(at.pid), visit(at.host), visit(at.issued), visit(at.finished), visit(at.last);
  visit(at.failure), visit(at.waiting), visit.ranks(at.blockers), visit(at.waited);
  visit(at.warned), visit(at.elsewhere), visit(at.unanswered), visit(at.left);
}

void fields(auto& visit, Failure& failure) {
  visit(failure.kind), visit(failure.sequence), visit(failure.subject), visit.ranks(failure.ranks);
  visit(failure.calls), visit(failure.detail), visit(failure.statuses);
}

void fields(auto& visit, Overview& overview) {
  visit(overview.name), visit(overview.history), visit(overview.statuses);
}

void fields(auto& visit, Tally& tally) {
  visit(tally.is_final), visit(tally.wants_answer), visit(tally.sent), visit(tally.received);
  visit(tally.issued), visit(tally.finished);
}

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

void require(bool holds) {
  if (!holds) throw std::runtime_error("a malformed frame");
}

template <typename T>
concept Structure = std::is_class_v<T> && !std::ranges::range<T>;

struct Writer {
  void operator()(Number auto number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void operator()(Structure auto& structure) { fields(*this, structure); }
  void operator()(std::ranges::range auto& items) {
    (*this)(static_cast<std::uint32_t>(items.size()));
    for (auto& item : items) (*this)(item);
  }
  void ranks(std::vector<int>& items) { (*this)(items); }

  std::string bytes;
};

struct Reader {
  void operator()(Number auto& number) {
    require(rest.size() >= sizeof number);
    std::memcpy(&number, rest.data(), sizeof number);
    rest.remove_prefix(sizeof number);
  }
  void operator()(Structure auto& structure) { fields(*this, structure); }
  // It grows as it reads, so that a wrong count cannot make it take much memory.
  void operator()(std::ranges::range auto& items) {
    std::uint32_t count;
    (*this)(count);
    while (count--) {
      items.push_back({});
      (*this)(items.back());
    }
  }
  void ranks(std::vector<int>& items) {
    (*this)(items);
    require(std::ranges::all_of(items, [&](int rank) { return 0 <= rank && rank < size; }));
  }

  std::string_view rest;
  int size;
};

template <std::size_t kIndex = 0>
Frame empty_frame(std::size_t index) {
  if constexpr (kIndex + 1 < std::variant_size_v<Frame>) {
    if (index != kIndex) return empty_frame<kIndex + 1>(index);
  }
  require(index == kIndex);
  return Frame(std::in_place_index<kIndex>);
}

}  // namespace

std::string encode(const Frame& frame) {
  Writer body, whole;
  body(static_cast<std::uint8_t>(frame.index()));
  std::visit([&](auto copy) { body(copy); }, frame);
  whole(static_cast<std::uint32_t>(body.bytes.size()));
  return whole.bytes + body.bytes;
}

std::optional<Frame> decode(std::string& bytes, int ranks) {
  std::uint32_t length;
  if (bytes.size() < sizeof length) return std::nullopt;
  Reader read{bytes, ranks};
  read(length);
  require(length <= kLongestFrame);
  if (read.rest.size() < length) return std::nullopt;
  read.rest = read.rest.substr(0, length);

  std::uint8_t index;
  read(index);
  Frame frame = empty_frame(index);
  std::visit(read, frame);
  if (const auto* failure = std::get_if<Failure>(&frame)) {
    require(failure->kind < Failure::Kind::closed && std::ssize(failure->calls) <= ranks);
    require(failure->statuses.empty() || std::ssize(failure->statuses) == ranks);
  }
  bytes.erase(0, sizeof length + length);
  return frame;
}

std::string address(Addressing addressing, const std::string& frame) {
  Writer write;
  write(addressing.to), write(addressing.from);
  return write.bytes + frame;
}

std::optional<std::pair<Addressing, std::string>> take_addressed(std::string& bytes) {
  Addressing addressing;
  std::uint32_t length;
  if (bytes.size() < sizeof addressing + sizeof length) return std::nullopt;
  Reader read{bytes, 0};
  read(addressing.to), read(addressing.from), read(length);
  require(length <= kLongestFrame);
  if (read.rest.size() < length) return std::nullopt;
  std::string frame = bytes.substr(sizeof addressing, sizeof length + length);
  bytes.erase(0, sizeof addressing + frame.size());
  return std::pair(addressing, std::move(frame));
}

bool is_goodbye(const std::string& frame) {
  constexpr std::size_t kIndexAt = sizeof(std::uint32_t);
  return frame.size() > kIndexAt && frame[kIndexAt] == static_cast<char>(Frame(Goodbye{}).index());
}

}  // namespace plait
