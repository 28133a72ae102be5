#include "engine/frames.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace plait {

namespace {

constexpr std::uint32_t kLongestFrame = 16 << 20;

// One list of fields serves both directions. Numbers are little-endian, as on every platform.
void fields(auto& visit, Probe& probe) { visit(probe.subject); }

void fields(auto& visit, Report& report) {
  visit(report.subject), visit(report.issued), visit(report.digest), visit(report.call);
}

void fields(auto& visit, Failure& failure) {
  visit(failure.kind), visit(failure.sequence), visit(failure.subject);
  visit(failure.ranks), visit(failure.calls), visit(failure.detail);
}

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

void require(bool holds) {
  if (!holds) throw std::runtime_error("a malformed frame");
}

struct Writer {
  void operator()(Number auto number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void operator()(const std::ranges::range auto& items) {
    (*this)(static_cast<std::uint32_t>(items.size()));
    for (const auto& item : items) (*this)(item);
  }

  std::string bytes;
};

struct Reader {
  void operator()(Number auto& number) {
    require(rest.size() >= sizeof number);
    std::memcpy(&number, rest.data(), sizeof number);
    rest.remove_prefix(sizeof number);
  }
  void operator()(std::ranges::range auto& items) {
    std::uint32_t count;
    (*this)(count);
    require(count <= rest.size());
    items.resize(count);
    for (auto& item : items) (*this)(item);
  }

  std::string_view rest;
};

}  // namespace

std::string encode(const Frame& frame) {
  Writer body, whole;
  body(static_cast<std::uint8_t>(frame.index()));
  std::visit([&](auto copy) { fields(body, copy); }, frame);
  whole(body.bytes);
  return whole.bytes;
}

std::optional<Frame> decode(std::string& bytes, int ranks) {
  std::uint32_t length;
  if (bytes.size() < sizeof length) return std::nullopt;
  Reader read{bytes};
  read(length);
  require(length <= kLongestFrame);
  if (read.rest.size() < length) return std::nullopt;
  read.rest = read.rest.substr(0, length);

  std::uint8_t index;
  read(index);
  require(index < std::variant_size_v<Frame>);
  Frame frame = index == 0 ? Frame(Probe{}) : index == 1 ? Frame(Report{}) : Frame(Failure{});
  std::visit([&](auto& alternative) { fields(read, alternative); }, frame);
  if (const auto* failure = std::get_if<Failure>(&frame)) {
    const auto is_rank = [&](int rank) { return 0 <= rank && rank < ranks; };
    require(failure->kind < Failure::Kind::closed && std::ranges::all_of(failure->ranks, is_rank));
  }
  bytes.erase(0, sizeof length + length);
  return frame;
}

}  // namespace plait
