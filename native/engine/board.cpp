#include "engine/board.h"

#include "engine/engine.h"

namespace plait {

namespace {

constexpr Duration kGlance = 40ms;

// Nothing rings when a kernel goes on.
constexpr Duration kGlanceWhileStuck = 10ms;

constexpr std::uint64_t kForeign = 1 << 15;

constexpr Name kWait = "a kernel's wait";

}  // namespace

Board::Waits Board::waits() const {
  Waits found;
  for (std::size_t block = 0; block < kBlocks; ++block) {
    found[block] = reports[block].wait.load(std::memory_order_relaxed);
  }
  return found;
}

const Plan& gpu_plan(Precision precision) {
  static const auto& plans = *[] {
    auto* made = new std::array<Plan, std::size(kPrecisionNames)>{};
    for (int number = 0; Plan& plan : *made) {
      plan.name = "a GPU";
      plan.precision = static_cast<Precision>(number++);
    }
    return made;
  }();
  return plans[static_cast<int>(precision)];
}

StuckKernel::StuckKernel(const Board& board, const Board::Waits& waits, std::uint64_t issued)
    : board_(board), waits_(waits) {
  for (std::size_t block = 0; block < waits.size(); ++block) {
    const std::uint64_t wait = waits[block];
    if (!wait) continue;
    const int peer = static_cast<int>(wait % kForeign) - 1;
    sequence = issued - static_cast<std::uint32_t>(issued - (wait >> 32));
    blockers.push_back(&ends_.emplace_back(peer, board.reports[block]));
    if (!(wait & kForeign)) continue;
    Header ours{};
    ours.sequence = sequence;
    Header theirs = ours;
    theirs.digest = ~ours.digest;  // Its flag shows no more than that they differ.
    disagreement = {peer, theirs, ours};
  }
}

// A GPU that serves several processes in turn may not have run the block since the peer's last
// message. So only a whole look that began after the peer had left shows that none will come.
bool StuckKernel::Blocker::in_transit() const {
  const std::uint64_t looks = report_.looks.load(std::memory_order_relaxed);
  looks_at_departure_ = looks_at_departure_.value_or(looks);
  return looks < *looks_at_departure_ + 3;
}

BoardWatcher::BoardWatcher(Engine& engine, Board& board, int rank)
    : engine_(engine),
      board_(board),
      rank_(rank),
      thread_(start_thread("plait-board", [this] { watch(); })) {}

BoardWatcher::~BoardWatcher() {
  {
    std::lock_guard lock(mutex_);
    ending_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

// A block also refuses after a failure, but then the engine has stopped already.
void BoardWatcher::report_refusal() {
  engine_.abort({.kind = Failure::Kind::broken,
                 .ranks = {rank_},
                 .detail = "two of its calls ran on the GPU at once. A graph's replay must be in "
                           "stream order with the communicator's other calls"});
}

void BoardWatcher::watch() {
  for (Board::Waits before{}; !engine_.failure();) {
    if (has_refusal()) report_refusal();
    const Board::Waits waits = board_.waits();
    if (waits == std::exchange(before, waits) && waits != Board::Waits{}) {
      await(waits);
      continue;
    }
    std::unique_lock lock(mutex_);
    if (wake_.wait_for(lock, kGlance, [&] { return ending_; })) break;
  }
  board_.stop.store(1, std::memory_order_release);
}

void BoardWatcher::await(const Board::Waits& waits) {
  const StuckKernel kernel(board_, waits, engine_.issued());
  Request request;
  request.stuck = &kernel;
  request.sequence = kernel.sequence;
  request.call = {.name = &kWait, .plan = &gpu_plan(Precision::exact), .shape = {}};
  engine_.submit(request);
  while (!engine_.wait(request, Clock::now() + kGlanceWhileStuck)) {
  }
}

}  // namespace plait
