#include "bindings/objects/exchange.h"

#include <cstring>
#include <numeric>

#include "bindings/invocation.h"
#include "bindings/labelled.h"
#include "bindings/objects/pickling.h"
#include "bindings/turn.h"

namespace plait {

namespace {

using enum Collective;

// The shortest cell lies beside a message's header in shared memory. Padding a short pickle to the
// longest costs about as much as a second call, which between hosts means filling one packet.
constexpr std::size_t kMinCell = 256, kMaxLocalCell = 4096, kMaxRemoteCell = 1280;
constexpr std::size_t kMaxCellsTogether = 32 * 1024, kCellUnit = 64;

// What a cell of a scatter starts with, since a rank sees no other cell.
struct ScatterStart {
  std::uint64_t listed_bytes;  // Of all manifests, which are then broadcast. Zero if not.
  std::uint64_t wanted_cell;
};

void assign(Array& array, const Part* part) {
  static std::byte nothing;
  array.assign_flat(part ? part->data : &nothing, part ? part->bytes : 0);
}

}  // namespace

Exchange::Exchange(nb::handle self, const Name& method, Collective collective, int root,
                   nb::handle algorithm)
    : self_(self),
      communicator_(Communicator::of(self)),
      label_(label_of(method, false, -1, root)),
      collective_(collective),
      root_(root),
      algorithm_(algorithm),
      is_signed_(communicator_.callbacks.signs_objects.is(Py_True)) {}

// The blocks that this rank receives.
std::span<Parcel> Exchange::own_blocks() {
  const std::span<Parcel> all = blocks_;
  if (collective_ == scatter) return all.subspan(communicator_.rank, 1);
  const bool receives = collective_ == all_gather || is_root() == (collective_ == gather);
  return receives ? all : all.first(0);
}

nb::object Exchange::subject(int block) const { return nb::make_tuple(number_, block); }

void Exchange::sign() {
  if (!is_signed_) return;
  number_ = communicator_.engine().issued();
  int block = gathers() ? communicator_.rank : 0;
  for (Parcel& parcel : sent) parcel.sign(communicator_.callbacks, subject(block++));
}

// The cells, in units, that the last two calls of this kind would have liked. All ranks agree.
std::span<std::uint8_t, 2> Exchange::history() const {
  const int row = gathers() ? 2 * (collective_ == gather) : 4 + 2 * (collective_ == scatter);
  char* all = PyByteArray_AS_STRING(communicator_.callbacks.cell_history.ptr());
  return std::span<std::uint8_t, 2>(reinterpret_cast<std::uint8_t*>(all) + row, 2);
}

std::size_t Exchange::cell_bytes() const {
  return std::max(kMinCell, kCellUnit * std::ranges::max(history()));
}

// Zero unless a cell that is allowed holds all of these whole.
std::size_t Exchange::wanted_cell(std::span<const Parcel> parcels, std::size_t start) const {
  std::size_t bytes = 0;
  for (const Parcel& parcel : parcels) {
    bytes = std::max(bytes, start + parcel.manifest_bytes(is_signed_) + parcel.stream.bytes);
  }
  const std::size_t longest =
      std::min(is_signed_ ? kMaxRemoteCell : kMaxLocalCell, kMaxCellsTogether / parcels.size());
  return bytes <= longest ? bytes : 0;
}

void Exchange::remember(std::size_t wanted_cell) {
  const std::span<std::uint8_t, 2> units = history();
  units[1] = std::exchange(units[0], (wanted_cell + kCellUnit - 1) / kCellUnit);
}

// The cells of a gather go to all ranks, so a forced algorithm would otherwise never run.
void Exchange::place_streams(std::size_t cell) {
  for (Parcel& parcel : sent) {
    parcel.is_inline = parcel.manifest_bytes(is_signed_) + parcel.stream.bytes <= cell &&
                       !(collective_ == gather && algorithm_);
  }
}

void Exchange::plan(Request& request, Collective collective, nb::handle algorithm) {
  if (collective != all_gather) request.call.root = root_;
  const PlanKey key{
      .collective = collective, .root = std::max(request.call.root, 0), .algorithm = algorithm};
  plan_labelled(communicator_, request, key, label_);
}

void Exchange::run(Collective collective, Bytes input, Bytes output, nb::handle algorithm,
                   const std::vector<std::int64_t>& lengths) {
  Turn turn(communicator_.engine(), label_);
  Operation operation;
  Request& request = operation.request;
  request.input.assign_flat(input.data(), input.size());
  request.output.assign_flat(output.data(), output.size());
  request.blocks.longest = collective == all_gather ? input.size() : output.size();
  if (!lengths.empty()) lay_out_shared(request, lengths, 1);
  plan(request, collective, algorithm);
  if (collective_ == gather && algorithm_) ++request.call.digest;  // Ranks must agree on that too.
  operation.result = nb::none();
  turn.take();
  communicator_.run(self_, operation);
}

void Exchange::broadcast_manifest() {
  const std::size_t cell = cell_bytes();
  place_streams(cell);
  const auto share = [&](std::size_t bytes) {
    cells_.assign(bytes, {});
    if (is_root()) sent[0].write(cells_, is_signed_);
    run(broadcast, is_root() ? cells_ : Bytes(), cells_, algorithm_);
    return blocks_[0].read(cells_, is_signed_);
  };
  if (!share(cell)) share(blocks_[0].manifest_bytes(is_signed_));
  remember(wanted_cell(blocks_));
}

void Exchange::gather_manifests() {
  const std::size_t cell = cell_bytes(), size = blocks_.size();
  place_streams(cell);
  cells_.resize((size + 1) * cell);
  const Bytes own = Bytes(cells_).last(cell);
  sent[0].write(own, is_signed_);
  run(all_gather, own, Bytes(cells_).first(size * cell),
      collective_ == gather ? nb::handle() : algorithm_);

  std::vector<std::int64_t> lengths;  // Of the manifests that did not fit.
  for (std::size_t rank = 0; rank < size; ++rank) {
    if (blocks_[rank].read(Bytes(cells_).subspan(rank * cell, cell), is_signed_)) continue;
    lengths.resize(size);
    lengths[rank] = blocks_[rank].manifest_bytes(is_signed_);
  }
  remember(wanted_cell(blocks_));
  if (lengths.empty()) return;
  std::vector<std::byte> mine(lengths[communicator_.rank]),
      all(std::reduce(lengths.begin(), lengths.end()));
  if (!mine.empty()) sent[0].write(mine, is_signed_);
  run(all_gather, mine, all, {}, lengths);
  for (std::size_t rank = 0, start = 0; rank < size; start += lengths[rank++]) {
    if (!lengths[rank]) continue;
    blocks_[rank].read(Bytes(all).subspan(start, lengths[rank]), is_signed_);
    if (blocks_[rank].is_inline) Parcel::refuse();  // Its stream would point into `all`.
  }
}

void Exchange::scatter_manifests() {
  const std::size_t cell = cell_bytes();
  ScatterStart start{0, is_root() ? wanted_cell(sent, sizeof start) : 0};
  place_streams(cell - sizeof start);
  if (!std::ranges::all_of(sent, &Parcel::is_whole)) {
    for (Parcel& parcel : sent) {
      parcel.is_inline = false;
      start.listed_bytes += parcel.manifest_bytes(is_signed_);
    }
  }
  cells_.resize((sent.size() + 1) * cell);
  for (std::size_t rank = 0; rank < sent.size(); ++rank) {
    const Bytes theirs = Bytes(cells_).subspan(rank * cell, cell);
    std::memcpy(theirs.data(), &start, sizeof start);
    if (!start.listed_bytes) sent[rank].write(theirs.subspan(sizeof start), is_signed_);
  }
  const Bytes own = Bytes(cells_).last(cell);
  run(scatter, Bytes(cells_).first(sent.size() * cell), own, algorithm_);
  std::memcpy(&start, own.data(), sizeof start);
  remember(start.wanted_cell);
  if (!start.listed_bytes) {
    for (Parcel& block : blocks_) block.is_inline = true;
    blocks_[communicator_.rank].read(own.subspan(sizeof start), is_signed_);
    return;
  }

  cells_.resize(start.listed_bytes);
  const auto each = [&](std::vector<Parcel>& parcels, auto action) {
    Bytes rest = cells_;
    for (Parcel& parcel : parcels) {
      if (rest.size() < Parcel().manifest_bytes(false)) Parcel::refuse();
      action(parcel, rest);
      rest = rest.subspan(std::min(parcel.manifest_bytes(is_signed_), rest.size()));
    }
  };
  each(sent, [&](Parcel& parcel, Bytes rest) { parcel.write(rest, is_signed_); });
  run(broadcast, is_root() ? cells_ : Bytes(), cells_, {});
  each(blocks_, [&](Parcel& parcel, Bytes rest) { parcel.read(rest, is_signed_); });
}

void Exchange::add_round(Operations& operations, std::size_t part) {
  std::vector<std::int64_t> lengths;
  lengths.reserve(blocks_.size());
  for (Parcel& block : blocks_) lengths.push_back(block.apart(part) ? block.apart(part)->bytes : 0);
  const std::int64_t total = std::reduce(lengths.begin(), lengths.end());
  if (!total) return;
  Operation& operation = *operations.emplace_back(new Operation);
  Request& request = operation.request;
  const auto place = [&](unsigned side, std::span<Parcel> parcels, bool is_list) {
    Array& whole = side ? request.output : request.input;
    if (parcels.empty()) return;
    if (!is_list) return assign(whole, parcels[0].apart(part));
    request.lists[side].resize(parcels.size());
    for (std::size_t i = 0; i < parcels.size(); ++i) {
      assign(request.lists[side][i], parcels[i].apart(part));
    }
    whole.assign_flat(nullptr, total);
  };
  // What came back of this rank's own manifests has crossed the network, and sizes the call.
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const Part* own = sent[i].apart(part);
    const std::int64_t bytes = own ? own->bytes : 0;
    if (bytes != lengths[gathers() ? communicator_.rank : i]) Parcel::refuse();
  }
  place(0, sent, collective_ == scatter);
  place(1, collective_ == broadcast && is_root() ? sent : own_blocks(), gathers());
  request.blocks.longest = lengths[0];
  lay_out_shared(request, lengths, 1);
  plan(request, collective_, algorithm_);
  operation.result = nb::none();
}

Exchange::Operations Exchange::begin() {
  blocks_.resize(collective_ == broadcast ? 1 : communicator_.size);
  if (collective_ == broadcast) {
    broadcast_manifest();
  } else {
    gathers() ? gather_manifests() : scatter_manifests();
  }

  std::optional<Turn> turn;
  if (!std::ranges::all_of(blocks_, &Parcel::is_whole))
    turn.emplace(communicator_.engine(), label_);
  // A rank's own stream is received in place. Its buffers cannot be, as the result will keep them.
  if (const int rank = communicator_.rank; collective_ != broadcast && !sent.empty()) {
    blocks_[rank].stream = sent[gathers() ? 0 : rank].stream;
  }
  for (Parcel& block : own_blocks()) block.allocate(communicator_.callbacks);
  Operations operations;
  if (!turn) return operations;
  const std::size_t parts = std::ranges::max_element(blocks_, {}, &Parcel::parts)->parts();
  for (std::size_t part = 0; part < parts; ++part) add_round(operations, part);
  turn->take();
  return operations;
}

std::span<const Parcel> Exchange::received() {
  const std::span<const Parcel> parcels = own_blocks();
  for (const Parcel& parcel : is_signed_ ? parcels : parcels.first(0)) {
    const int block = &parcel - blocks_.data();
    parcel.check(self_, gathers() ? block : root_, subject(block));
  }
  return parcels;
}

nb::object Exchange::conclude(nb::handle given) {
  const std::span<const Parcel> parcels = received();
  if (parcels.empty()) return collective_ == broadcast ? nb::borrow(given) : nb::none();
  if (!gathers()) return unpickle(communicator_.callbacks, parcels[0]);
  nb::list objects;
  for (const Parcel& parcel : parcels) objects.append(unpickle(communicator_.callbacks, parcel));
  return objects;
}

}  // namespace plait
