#include "transport/shm/shm.h"

#include <cerrno>
#include <span>

#include "system/buffer.h"
#include "transport/shm/cma.h"
#include "transport/shm/stager.h"

namespace plait {

namespace {

// Below these lengths, a copy through staging costs less than the wait for the loan's return, and
// than the system call.
constexpr std::size_t kShareFrom = 1024;
constexpr std::size_t kCmaFrom = 64 * 1024;

// Beyond this, claiming a payload's lines ahead takes longer than the wait that hides it.
constexpr std::size_t kClaimUpTo = 2048;

// Beyond this, the processor has noticed by itself that a payload is being read.
constexpr std::size_t kPrefetchUpTo = 1024;

// Fetches cache lines for writing, without waiting for them.
void claim(const void* start, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64) {
    const char* line = static_cast<const char*>(start) + at;
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(*line));  // The built-in needs a flag to emit this.
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

// Knowing that the length is small, the compiler would use a `rep` instruction, which starts
// slowly.
void copy_short(std::byte* target, const std::byte* source, std::size_t bytes) {
  for (; bytes >= 8; bytes -= 8, target += 8, source += 8) std::memcpy(target, source, 8);
  for (std::size_t size : {4, 2, 1}) {
    if (!(bytes & size)) continue;
    std::memcpy(target, source, size);
    target += size;
    source += size;
  }
}

class ShmSender final : public Sender {
 public:
  ShmSender(Staging& staging, Arena& arena, Footprint& footprint)
      : Sender(staging.peer, staging.channel),
        staging_(staging),
        fifo_(staging.open_outward(arena)),
        theirs_(staging.theirs),
        footprint_(footprint) {}

  bool ready(Protocol protocol) override {
    if (has_room(protocol)) return true;
    staging_.refresh();
    return has_room(protocol);
  }

  std::byte* reserve(Protocol protocol, std::size_t bytes) override {
    return protocol == Protocol::simple ? buffer() : fifo_.payload_of(next_, bytes);
  }

  // Only a copy can use non-temporal stores.
  bool prefers_copy(Protocol protocol, std::size_t bytes) const override {
    return protocol == Protocol::simple && bytes >= Stager::kWorthFrom &&
           !staging_.chosen_was_kept() && !copies_without_fetching();
  }

  void post(Protocol protocol, const Header& header, const std::byte* payload, bool) override {
    const std::size_t length = header.length;
    if (length <= sizeof(Slot::payload)) {
      if (payload != slot().payload) copy_short(slot().payload, payload, length);
      publish(header, Form::in_slot);
    } else if (protocol == Protocol::ll) {
      if (length > sizeof(Slot::longer_payload)) note_length(length, longest_in_slot_, kSlots);
      std::byte* place = fifo_.payload_of(next_, length);
      if (place != payload) copy_bytes(place, payload, length);
      publish(header, Form::in_slot);
    } else {
      stage(header, payload, false);
    }
    prepare_next(protocol, length);
  }

  // The receiver copies one slice out while this rank copies the next in. They share one buffer, so
  // that the receiver can keep all of their lines for its own next message.
  void post_sliced(const Header& header, const std::byte* payload,
                   std::size_t slice_bytes) override {
    const std::size_t slices = header.length / slice_bytes;
    if (slices < 2) return post(Protocol::simple, header, payload, false);
    if (slices > free_slots()) staging_.refresh();
    stage(header, payload, false, std::min(slices, free_slots()));
  }

  bool lends_in_place(bool shared) const override {
    return (shared && theirs_.segment.maps_heap) || theirs_.segment.uses_cma;
  }

  Ticket lend(const Header& header, const Loan& loan) override {
    const std::uint64_t message = next_;
    if (loan.shared_source && (loan.shared_reply || !loan.wants_reply) &&
        header.length >= kShareFrom && theirs_.segment.maps_heap) {
      lent_[message % kSlots] = {loan.source, loan.reply};
      slot().loan = {loan.shared_source, loan.shared_reply};
      publish(header, Form::shared);
      return {message};
    }
    if (loan.wants_reply) {
      stage(header, loan.source, true);
      return {message, buffer()};
    }
    if (loan.lasts && theirs_.segment.uses_cma && header.length >= kCmaFrom) {
      lent_[message % kSlots] = {loan.source, nullptr};
      slot().loan = {reinterpret_cast<std::uint64_t>(loan.source), 0};
      publish(header, Form::cma);
      return {message};
    }
    post(Protocol::simple, header, loan.source, false);
    return {};
  }

  bool returned(const Ticket& ticket) override {
    if (staging_.consumed() < ticket.message) staging_.refresh();
    collect_reply();
    return staging_.consumed() >= ticket.message;
  }

  void reclaim(const Ticket& ticket) override { staging_.reclaim(ticket.reply); }

  // A declined loan has not been consumed, so its slot and its source are as they were.
  bool restage() override {
    const std::uint64_t message = fifo_.declined.load(std::memory_order_acquire);
    if (message == restaged_) return false;
    staging_.refresh();
    collect_reply();  // The peer has consumed the one before, so this empties the spare buffer.
    const Header& header = fifo_.slots[message % kSlots].header;
    const Lent& lent = lent_[message % kSlots];
    (header.form == Form::cma ? theirs_.segment.uses_cma : theirs_.segment.maps_heap) = false;
    copy_bytes(staging_.spare_buffer(fifo_), lent.source, header.length);
    if (lent.reply) awaited_reply_ = {lent.reply, header.length};
    fifo_.restaged.store(restaged_ = message, std::memory_order_release);
    theirs_.wake();
    return true;
  }

  void trim() override {
    if (!longest_staged_ && !longest_in_slot_) return;
    staging_.trim();
    if (free_slots() == kSlots) {
      discard_shared(fifo_.longest_payloads[0], sizeof fifo_.longest_payloads);
    }
    longest_staged_ = longest_in_slot_ = 0;
  }

 private:
  struct Lent {
    const std::byte* source;
    std::byte* reply;
  };

  // Messages of this length will in time touch so many places of that length.
  void note_length(std::size_t length, std::size_t& longest, unsigned places) {
    if (length <= longest) [[likely]] {
      return;
    }
    const std::size_t pages = (length + 4095) & -4096;
    footprint_.bytes += places * (pages - std::exchange(longest, pages));
  }

  // Moves the reply to a restaged loan to where the borrower would have written it.
  void collect_reply() {
    if (awaited_reply_.empty() || staging_.consumed() < restaged_) [[likely]] {
      return;
    }
    copy_bytes(awaited_reply_.data(), staging_.spare_buffer(fifo_), awaited_reply_.size());
    awaited_reply_ = {};
  }

  Slot& slot() const { return fifo_.slots[next_ % kSlots]; }
  std::byte* buffer() const { return staging_.buffer(staging_.chosen()); }

  std::size_t free_slots() const { return kSlots - (next_ - 1 - staging_.consumed()); }

  bool has_room(Protocol protocol) {
    return free_slots() && (protocol != Protocol::simple || staging_.choose());
  }

  // The next message is likely to be like this one. Its cache misses are taken now, while this rank
  // would only wait for its peers. Between distant cores that saves a third of a 1 KiB all-reduce.
  void prepare_next(Protocol protocol, std::size_t length) {
    if (length > kClaimUpTo || !ready(protocol)) return;
    claim(&slot(), 1);
    if (length <= sizeof(Slot::payload)) return;
    claim(protocol == Protocol::ll ? fifo_.payload_of(next_, length) : buffer(), length);
  }

  void stage(const Header& header, const std::byte* payload, bool wants_reply,
             std::size_t slices = 1) {
    note_length(header.length, longest_staged_, kBuffers);
    std::byte* const buffer = this->buffer();
    // A reply is written into the lines that were just read, so those must be in a cache.
    const bool may_bypass_cache =
        payload != buffer && !wants_reply && prefers_copy(Protocol::simple, header.length);
    staging_.fill(wants_reply ? Staging::kHeld : next_ + slices - 1);
    const auto fill = [&](Copier copy) {
      Header slice = header;
      for (std::uint32_t offset = 0; slices; offset += slice.length) {
        slice.length = header.length - offset;
        if (--slices) slice.length = slice.length / (slices + 1) & -64;
        if (slice.length && payload != buffer)
          copy(buffer + offset, payload + offset, slice.length);
        slot().staged = {offset, slices == 0};
        publish(slice, Form::staged, staging_.chosen());
      }
    };
    may_bypass_cache ? stager_.run(header.length, fill) : fill(copy_bytes);
  }

  void publish(const Header& header, Form form, unsigned buffer = 0) {
    Slot& slot = this->slot();
    slot.header = header;
    slot.header.form = form;
    slot.header.buffer = buffer;
    slot.flag.store(next_++, std::memory_order_release);
    theirs_.wake();
  }

  Staging& staging_;
  Fifo& fifo_;
  const LocalRank theirs_;
  Footprint& footprint_;
  std::size_t longest_staged_ = 0, longest_in_slot_ = 0;  // Since the last trim.
  std::uint64_t next_ = 1;                                // The number of the next message.
  Stager stager_;
  std::uint64_t restaged_ = 0;  // The latest loan that was.
  std::span<std::byte> awaited_reply_;
  Lent lent_[kSlots];  // Beside the slots, for those that hold a loan.
};

class ShmReceiver final : public Receiver {
 public:
  ShmReceiver(Staging& staging, Footprint& footprint)
      : Receiver(staging.peer, staging.channel),
        staging_(staging),
        theirs_(staging.theirs),
        footprint_(footprint) {}

  const Header* peek() override {
    if (!fifo_ && !(fifo_ = staging_.find_inward())) [[unlikely]] {
      return nullptr;
    }
    const Slot& slot = this->slot();
    if (arrived_) return &slot.header;
    if (slot.flag.load(std::memory_order_acquire) != next_) return nullptr;
    const Header& header = slot.header;
    if (header.form >= Form::shared && !borrow(slot)) return nullptr;
    if (header.form <= Form::staged && header.length > sizeof slot.payload) {
      // The misses overlap each other, and the checks that come before the payload's use.
      const std::byte* start = payload();
      const std::size_t bytes = std::min<std::size_t>(header.length, kPrefetchUpTo);
      for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
    }
    arrived_ = true;
    return &header;
  }

  const std::byte* payload() override {
    const Slot& slot = this->slot();
    switch (slot.header.form) {
      case Form::in_slot:
        return fifo_->payload_of(next_, slot.header.length);
      case Form::staged:
        return staging_.buffer(slot.header.buffer) + slot.staged.offset;
      case Form::shared:
        return source_;
      default:
        if (source_) return source_;
        copy_to(footprint_.grow(local_, slot.header.length), slot.header.length);
        return local_.data();
    }
  }

  void copy_to(std::byte* target, std::size_t bytes) override {
    if (!needs_cma()) {
      copy_bytes(target, payload(), bytes);
    } else if (!cma_read(theirs_.segment.pid, target, slot().loan.source, bytes)) {
      if (errno == ESRCH || lender_aborted()) throw VoidLoan{peer};
      // Either process may have changed its user, its seccomp filter or whether it is dumpable, and
      // some memory cannot be pinned.
      decline();
      throw LoanDeclined{};
    }
  }

  void copy_non_temporal_to(std::byte* target, std::size_t bytes) override {
    needs_cma() ? copy_to(target, bytes) : Receiver::copy_non_temporal_to(target, bytes);
  }

  std::byte* reply() override {
    const Slot& slot = this->slot();
    replied_ = true;
    if (slot.header.form == Form::shared) return reply_;
    return staging_.buffer(slot.header.buffer);
  }

  void vouch() const override {
    if (slot().header.form >= Form::shared && lender_aborted()) throw VoidLoan{peer};
  }

  void release() override {
    const Header& header = slot().header;
    if (header.form == Form::staged && slot().staged.is_last) {
      // The sender claims the lines of a short message ahead, and so gains nothing by a trade.
      const bool trades = !replied_ && header.length > kClaimUpTo;
      fifo_->handed_back[next_ % kSlots] = trades ? staging_.trade(header.buffer) : header.buffer;
    }
    arrived_ = replied_ = false;
    fifo_->consumed.store(next_++, std::memory_order_release);
    theirs_.wake();
  }

  void trim() override { local_ = {}; }

 private:
  const Slot& slot() const { return fifo_->slots[next_ % kSlots]; }

  bool needs_cma() const { return slot().header.form == Form::cma && !source_; }

  // Finds where a loan and its reply lie. Returns false while it waits for the lender to stage it.
  bool borrow(const Slot& slot) {
    if (declined_ == next_) [[unlikely]] {
      source_ = reply_ = staging_.spare_buffer(*fifo_);
      return fifo_->restaged.load(std::memory_order_acquire) == next_;
    }
    if (slot.header.form == Form::cma) {
      source_ = nullptr;
      return true;
    }
    source_ = heap_at(slot.loan.source);
    reply_ = slot.loan.reply ? heap_at(slot.loan.reply) : source_;
    if (source_ && reply_) [[likely]] {
      return true;
    }
    decline();
    return false;
  }

  // Good for the length of one message. Null if it cannot be mapped.
  std::byte* heap_at(std::uint64_t offset) {
    if (!window_.holds(offset)) {
      // The flag of the loan's message covers the start.
      const std::uint64_t start = theirs_.status.heap.load(std::memory_order_relaxed);
      window_ = theirs_.segment.windows.around(start, offset);
    }
    return window_.at(offset);
  }

  [[gnu::cold]] void decline() {
    arrived_ = false;
    fifo_->declined.store(declined_ = next_, std::memory_order_release);
    theirs_.status.declines.fetch_add(1, std::memory_order_release);
    theirs_.wake();
  }

  // A lender raises the flag before its caller can touch the array. The fence keeps this rank's
  // reads of the array ahead of its read of the flag.
  bool lender_aborted() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return theirs_.has_aborted();
  }

  Staging& staging_;
  Fifo* fifo_ = nullptr;
  const LocalRank theirs_;
  Footprint& footprint_;
  Window window_;  // The latest.
  std::uint64_t next_ = 1;
  Buffer local_;
  bool arrived_ = false, replied_ = false;
  std::byte *source_ = nullptr, *reply_ = nullptr;  // Of a loan. Null for one that CMA will read.
  std::uint64_t declined_ = 0;                      // The latest loan that was.
};

}  // namespace

std::unique_ptr<Sender> shm_sender(Staging& staging, Arena& arena, Footprint& footprint) {
  return std::make_unique<ShmSender>(staging, arena, footprint);
}

std::unique_ptr<Receiver> shm_receiver(Staging& staging, Footprint& footprint) {
  return std::make_unique<ShmReceiver>(staging, footprint);
}

}  // namespace plait
