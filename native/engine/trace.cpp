#include "engine/trace.h"

#include <algorithm>
#include <cstdio>
#include <random>

namespace plait {

namespace {

// Calls beyond these, which the writer has yet to take, are only counted.
constexpr std::size_t kMaxEvents = 1 << 18;

constexpr unsigned kTracks = 256;  // Any more messages in flight share the last.

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    if (static_cast<unsigned char>(letter) >= ' ') {
      result += letter;
      continue;
    }
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", letter);
    result += escape;
  }
  return result + '"';
}

std::string microseconds(Duration span) {
  const auto nanoseconds = std::max<std::int64_t>(span / 1ns, 0);
  return std::to_string(nanoseconds / 1000) + '.' +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

}  // namespace

Trace::Trace(TraceSettings settings)
    : settings_(std::move(settings)),
      zero_(Clock::now() - (std::chrono::system_clock::now().time_since_epoch() -
                            std::chrono::nanoseconds(settings_.origin))),
      // Viewers want a track's number to be unique among all processes.
      first_track_((1 + std::random_device()() % (1 << 22)) * kTracks) {
  begin('M', 0, "process_name", zero_);
  text_ += R"(,"args":{"name":"rank )" + std::to_string(settings_.job_rank) + "\"}}";
  settings_.file->add(*this);
}

Trace::~Trace() { settings_.file->remove(*this); }

void Trace::add_end(const Request& request, bool done) {
  add(done ? Event::Kind::done : Event::Kind::failed, request, {});
}

void Trace::add_wait(const Request& request, const std::vector<int>& blockers) {
  add(Event::Kind::wait, request, blockers);
}

void Trace::add(Event::Kind kind, const Request& request, std::vector<int> blockers) {
  if (request.kind > Request::Kind::receive || request.probe == Request::Probe::immediate) return;
  const bool collective = request.kind == Request::Kind::collective;
  const Time now = Clock::now();
  std::lock_guard lock(mutex_);
  if (events_.size() == kMaxEvents) {
    ++dropped_;
    return;
  }
  events_.push_back({kind, collective ? request.sequence : 0, request.issued_at, now, request.call,
                     p2p_call_of(request), std::move(blockers)});
}

std::string Trace::take_text() {
  std::unique_lock lock(mutex_);
  const std::vector<Event> events = std::exchange(events_, {});
  const std::uint64_t dropped = std::exchange(dropped_, 0);
  lock.unlock();
  for (const Event& event : events) spell(event);
  if (dropped) {
    begin('i', 0, std::to_string(dropped) + " calls are missing", Clock::now());
    text_ += R"(,"s":"t"})";
  }
  return std::exchange(text_, {});
}

void Trace::spell(const Event& event) {
  const std::string call = event.sequence ? describe(event.call) : describe(event.p2p);
  const std::size_t tab = call.find('\t');
  if (event.kind == Event::Kind::wait) {
    if (busy_until_.empty()) name_track(0);
    begin('i', 0, "waiting", event.end);
    text_ += R"(,"s":"t","args":{"for":")";
    for (const int& rank : event.blockers) {
      text_ += (&rank == event.blockers.data() ? "" : ", ") + std::to_string(rank);
    }
    text_ += "\",";
  } else {
    const unsigned track = track_for(event);
    // Collectives run one at a time, so one that was queued begins where the last has ended.
    const Time start = std::max(event.start, std::exchange(busy_until_[track], event.end));
    begin('X', track, call.substr(0, std::min(call.find('('), tab)), start);
    text_ += R"(,"dur":)" + microseconds(event.end - start) + R"(,"args":{)";
    if (start > event.start) text_ += R"("queued_us":)" + microseconds(start - event.start) + ',';
    if (event.kind == Event::Kind::failed) text_ += R"("failed":true,)";
  }
  if (event.sequence) {
    text_ += R"("number":)" + std::to_string(event.sequence) + R"(,"algorithm":)" +
             quoted(event.call.plan->name) + ',';
  }
  text_ += R"("bytes":)" + std::to_string(event.p2p.bytes) + R"(,"call":)" +
           quoted(call.substr(0, tab)) + "}}";
}

unsigned Trace::track_for(const Event& event) {
  if (busy_until_.empty()) name_track(0);
  if (event.sequence) return 0;
  unsigned track = 1;
  while (track < busy_until_.size() && busy_until_[track] > event.start && track + 1 < kTracks) {
    ++track;
  }
  if (track == busy_until_.size()) name_track(track);
  return track;
}

void Trace::name_track(unsigned track) {
  busy_until_.push_back({});
  begin('M', track, "thread_name", zero_);
  text_ += R"(,"args":{"name":)" + quoted(settings_.name + (track ? ": messages" : "")) + "}}";
}

// To a viewer, process 0 is the kernel's idle task.
void Trace::begin(char phase, unsigned track, const std::string& name, Time time) {
  text_ += std::string("\n,{\"ph\":\"") + phase + R"(","pid":)" +
           std::to_string(settings_.job_rank + 1) + R"(,"tid":)" +
           std::to_string(first_track_ + track) + R"(,"name":)" + quoted(name) + R"(,"ts":)" +
           microseconds(time - zero_);
}

}  // namespace plait
