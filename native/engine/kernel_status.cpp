#include "engine/kernel_status.h"

#include "engine/engine.h"

namespace plait {

namespace {

constexpr Duration kGlance = 40ms;

// Nothing rings when a kernel goes on.
constexpr Duration kGlanceWhileStuck = 10ms;

constexpr Name kWait = "a kernel's wait";

}  // namespace

KernelStatus::Waits KernelStatus::waits() const {
  Waits found;
  for (std::size_t block = 0; block < kKernelBlocks; ++block) {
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

StuckKernel::StuckKernel(const KernelStatus& status, const KernelStatus::Waits& waits,
                         std::uint64_t issued)
    : status_(status), waits_(waits) {
  for (std::size_t block = 0; block < waits.size(); ++block) {
    const std::uint64_t wait = waits[block];
    if (!wait) continue;
    const int peer = static_cast<int>(wait % kKernelForeign) - 1;
    sequence = issued - static_cast<std::uint32_t>(issued - (wait >> 32));
    blockers.push_back(&ends_.emplace_back(peer, status.reports[block]));
    if (!(wait & kKernelForeign)) continue;
    Header ours{};
    ours.sequence = sequence;
    Header theirs = ours;
    theirs.digest = ~ours.digest;  // Its flag shows no more than that they differ.
    disagreement = {peer, theirs, ours};
  }
}

// A GPU that serves several processes in turn may not have run the block since the peer's last
// message. So only a whole look that began after the peer had left shows that none will come.
bool StuckKernel::Blocker::in_transit(std::optional<std::uint64_t>) const {
  const std::uint64_t looks = report_.looks.load(std::memory_order_relaxed);
  looks_at_departure_ = looks_at_departure_.value_or(looks);
  return looks < *looks_at_departure_ + 3;
}

KernelWatcher::KernelWatcher(Engine& engine, KernelStatus& status, int rank)
    : engine_(engine),
      status_(status),
      rank_(rank),
      thread_(start_thread("plait-kernels", [this] { watch(); })) {}

KernelWatcher::~KernelWatcher() {
  {
    std::lock_guard lock(mutex_);
    ending_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

// A block also refuses after a failure, but then the engine has stopped already.
void KernelWatcher::report_refusal() {
  engine_.abort({.kind = Failure::Kind::broken,
                 .ranks = {rank_},
                 .detail = "two of its calls ran on the GPU at once. A graph's replay must be in "
                           "stream order with the communicator's other calls"});
}

void KernelWatcher::watch() {
  for (KernelStatus::Waits before{}; !engine_.failure();) {
    if (has_refusal()) report_refusal();
    const KernelStatus::Waits waits = status_.waits();
    if (waits == std::exchange(before, waits) && waits != KernelStatus::Waits{}) {
      await(waits);
      continue;
    }
    std::unique_lock lock(mutex_);
    if (wake_.wait_for(lock, kGlance, [&] { return ending_; })) break;
  }
  status_.stop.store(1, std::memory_order_release);
}

void KernelWatcher::await(const KernelStatus::Waits& waits) {
  const StuckKernel kernel(status_, waits, engine_.issued());
  Request request;
  request.stuck = &kernel;
  request.sequence = kernel.sequence;
  request.call = {.name = &kWait, .plan = &gpu_plan(Precision::exact), .shape = {}};
  engine_.submit(request);
  while (!engine_.wait(request, Clock::now() + kGlanceWhileStuck)) {
  }
}

}  // namespace plait
