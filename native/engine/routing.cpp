#include "engine/routing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "engine/request.h"

namespace plait {

namespace {

using std::to_string;

static_assert(std::endian::native == std::endian::little);

bool has_repeats(const std::vector<std::int64_t>& rows, std::uint64_t bound) {
  std::vector<bool> seen(bound);
  for (std::int64_t row : rows) {
    if (seen[row]) return true;
    seen[row] = true;
  }
  return false;
}

}  // namespace

std::vector<std::int64_t> Integers::read(std::size_t count) const {
  std::vector<std::int64_t> values(count);
  auto* bytes = reinterpret_cast<std::byte*>(values.data());
  const std::size_t width = type->bytes, spare_bits = 64 - 8 * width;
  array.gather(0, count * width, bytes);
  // From the end, so that widening overwrites nothing that is still to be read.
  for (std::size_t i = count; spare_bits && i--;) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, bytes + i * width, width);
    const bool is_signed = type->arithmetic <= DataType::int64;
    values[i] = is_signed ? static_cast<std::int64_t>(bits << spare_bits) >> spare_bits : bits;
  }
  return values;
}

void Integers::write(std::size_t position, std::int64_t value) const {
  array.scatter(position * type->bytes, type->bytes, reinterpret_cast<std::byte*>(&value));
}

std::uint64_t Routing::begin(Request& request) {
  std::vector<std::int64_t> counts[2] = {read_counts(send_counts, "send_counts"), {}};
  if (combines_) {
    counts[1] = read_counts(recv_counts, "recv_counts");
    if (counts[0][rank_] != counts[1][rank_]) {
      refuse(ErrorCode::own_rows, "it sends itself " + to_string(counts[0][rank_]) +
                                      " rows, but recv_counts expects " +
                                      to_string(counts[1][rank_]));
    }
  } else {
    counts[1].resize(ranks_);
    counts[1][rank_] = counts[0][rank_];
  }
  const unsigned packed = combines_;
  if (!refuses()) read_rows(request, std::reduce(counts[packed].begin(), counts[packed].end()));

  std::uint64_t longest = 0;
  for (unsigned side : {0, 1}) {
    std::vector<Blocks::Extent>& extents = request.blocks.extents[side];
    extents.reserve(ranks_);
    std::uint64_t start = 0;
    for (std::int64_t count : counts[side]) {
      const std::uint64_t length = refuses() ? 0 : count * row_bytes;
      extents.push_back({start, length});
      start += side == packed ? length : capacity * row_bytes;
      longest = std::max(longest, length);
    }
  }
  stated_.assign(ranks_, kUnheard);
  stated_[rank_] = request.blocks.length(1, rank_);
  if (refuses()) return 0;

  if (request.input.overlaps(request.output)) request.copy_input();
  if (repeats_) {
    origin_.assign(request.output);
    const std::uint64_t bytes = rows_.size() * row_bytes;
    request.output.assign_flat(returned_.at_least(bytes), bytes);
  } else if (!rows_.empty()) {
    (combines_ ? request.output : request.input).pick_rows(rows_.data(), row_bytes);
  }
  return longest;
}

// The first error counts.
void Routing::refuse(ErrorCode code, std::string why) {
  if (refuses()) return;
  refusal_ = static_cast<std::uint64_t>(code) << kErrorShift;
  fault = "on rank " + to_string(rank_) + ", " + why;
  culprits.push_back(rank_);
}

std::vector<std::int64_t> Routing::read_counts(const Integers& counts, const char* role) {
  std::vector<std::int64_t> values = counts.read(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) {
    const std::int64_t count = values[peer];
    if (static_cast<std::uint64_t>(count) <= capacity) continue;
    const std::string entry = role + ("[" + to_string(peer)) + "] is " + to_string(count);
    if (count < 0) {
      refuse(ErrorCode::negative, entry + ", which is not a number of rows");
    } else {
      refuse(ErrorCode::over_capacity, entry + ", but the capacity is " + to_string(capacity));
    }
  }
  return values;
}

void Routing::read_rows(const Request& request, std::uint64_t total) {
  const std::uint64_t rows = (combines_ ? request.output : request.input).bytes / row_bytes;
  const auto has = [&] { return (combines_ ? "out has " : "x has ") + to_string(rows) + " rows"; };
  if (total > (indices.type ? indices.size() : rows)) {
    const std::string sum = combines_ ? "recv_counts adds up to " : "send_counts adds up to ";
    const std::string room = indices.type ? "indices has " + to_string(indices.size()) : has();
    return refuse(ErrorCode::too_many, sum + to_string(total) + ", but " + room);
  }
  if (!indices.type) return;
  rows_ = indices.read(total);
  for (std::size_t k = 0; k < total; ++k) {
    if (static_cast<std::uint64_t>(rows_[k]) < rows) continue;
    return refuse(ErrorCode::bad_index,
                  "indices[" + to_string(k) + "] is " + to_string(rows_[k]) + ", but " + has());
  }
  repeats_ = combines_ && has_repeats(rows_, rows);
  if (repeats_ && !request.kernel) {
    refuse(ErrorCode::bad_index, std::string("indices names a row twice, but elements of type ") +
                                     request.call.type->name.text + " cannot be added");
  }
}

std::uint64_t Routing::hear(Request& request, unsigned peer, std::uint64_t stated) {
  std::uint64_t& length = request.blocks.extents[1][peer].length;
  const std::uint64_t code = stated >> kErrorShift;
  if (code && code <= std::size(kErrorTexts)) {
    if (culprits.empty() || (!refuses() && static_cast<int>(peer) < std::ranges::min(culprits))) {
      fault = "rank " + to_string(peer) + " has " + kErrorTexts[code - 1] + ", and sent no rows";
    }
    culprits.push_back(peer);
    stated_[peer] = stated;
    return length = 0;
  }
  // Any other extent leaves the length as it is, and so the header will not agree.
  const bool fits = stated <= capacity * row_bytes && stated % row_bytes == 0;
  if (fits && (!combines_ || refuses())) length = stated;
  return stated_[peer] = length;
}

void Routing::finish(Request& request) {
  if (combines_) {
    if (repeats_ && culprits.empty()) add_repeats(request);
    return;
  }
  for (int peer = 0; peer < ranks_; ++peer) {
    recv_counts.write(peer, refuses() ? 0 : request.blocks.length(1, peer) / row_bytes);
  }
}

void Routing::add_repeats(const Request& request) {
  std::vector<std::pair<std::int64_t, const std::byte*>> order;
  order.reserve(rows_.size());
  for (std::int64_t row : rows_)
    order.emplace_back(row, returned_.data() + order.size() * row_bytes);
  std::ranges::sort(order);
  std::vector<const std::byte*> terms;
  Buffer spare;
  for (auto next = order.begin(); next != order.end();) {
    const std::int64_t row = next->first;
    for (terms.clear(); next != order.end() && next->first == row; ++next) {
      terms.push_back(next->second);
    }
    const std::byte* result = terms[0];
    if (terms.size() > 1) {
      std::byte* sum = origin_.flat ? origin_.data + row * row_bytes : spare.at_least(row_bytes);
      request.kernel({terms.data(), terms.size(), &sum, 1, row_bytes, 1});
      if (origin_.flat) continue;
      result = sum;
    }
    origin_.scatter(row * row_bytes, row_bytes, result);
  }
}

}  // namespace plait
