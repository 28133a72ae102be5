// The kernel status: host memory on which a GPU's thread blocks say what they wait for, and are
// told to stop. plait/gpu/layout.py says where things lie.
//
// A kernel judges nothing. It waits until its message comes or the kernel status says stop, and a
// thread here puts any wait that stands still before the watchdog, as a collective of the engine's
// is.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "engine/plan_executor.h"

namespace plait {

class Engine;

struct KernelStatus {
  struct Report {
    // Zero, or from the top: 32 bits of the call's number, 16 of the message's, one for having
    // found another call's message in its place, and 15 for the peer plus one.
    std::atomic<std::uint64_t> wait;
    std::atomic<std::uint64_t> looks;  // It grows for as long as the block keeps looking.
  };

  using Waits = std::array<std::uint64_t, kKernelBlocks>;
  Waits waits() const;

  std::atomic<std::uint64_t> stop;
  std::atomic<std::uint64_t> refused;  // Set by a block that found another call's running.
  std::uint64_t padding[14];
  Report reports[kKernelBlocks];
};

static_assert(offsetof(KernelStatus, stop) == kKernelStopAt);
static_assert(offsetof(KernelStatus, refused) == kKernelRefusedAt);
static_assert(offsetof(KernelStatus, reports) == kKernelReportsAt);
static_assert(sizeof(KernelStatus::Report) == kKernelReportBytes);

// What stands in a call's record for the plan of a kernel, or of a way through the host.
const Plan& gpu_plan(Precision);

// The waits of a kernel that has stood still.
class StuckKernel {
 public:
  StuckKernel(const KernelStatus&, const KernelStatus::Waits&, std::uint64_t issued);

  bool has_moved() const { return status_.waits() != waits_; }

  std::uint64_t sequence = 0;
  std::vector<Endpoint*> blockers;
  std::optional<Disagreement> disagreement;

 private:
  class Blocker final : public Endpoint {
   public:
    Blocker(int peer, const KernelStatus::Report& report) : Endpoint(peer, 0), report_(report) {}
    bool in_transit(std::optional<std::uint64_t>) const override;

   private:
    const KernelStatus::Report& report_;
    mutable std::optional<std::uint64_t> looks_at_departure_;
  };

  const KernelStatus& status_;
  const KernelStatus::Waits waits_;
  std::list<Blocker> ends_;
};

// The engine must be closed first, and the kernel status must outlast this.
class KernelWatcher {
 public:
  KernelWatcher(Engine&, KernelStatus&, int rank);
  ~KernelWatcher();

  // Any thread may ask, and fail the engine for it.
  bool has_refusal() const { return status_.refused.load(std::memory_order_relaxed); }
  void report_refusal();

 private:
  void watch();
  void await(const KernelStatus::Waits&);

  Engine& engine_;
  KernelStatus& status_;
  const int rank_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace plait
