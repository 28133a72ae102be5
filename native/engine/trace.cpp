#include "engine/trace.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

namespace plait {

namespace {

constexpr Duration kEvery = 100ms;

// A rank may be frozen while it holds the lock. That must not keep another from closing.
constexpr Duration kLastLockTimeout = 2s;

// Calls beyond these, which the writer has yet to take, are only counted.
constexpr std::size_t kMaxEvents = 1 << 18, kMaxUnwrittenBytes = 256 << 10;

constexpr unsigned kTracks = 256;  // Any more messages in flight share the last.

// Every event is a line of its own, and the file ends like this.
constexpr std::string_view kEnd = "\n]\n";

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

bool set_lock(const Descriptor& file, short type) {
  struct flock range{};
  range.l_type = type;
  range.l_start = kTraceWritersByte;
  range.l_len = 1;
  return !fcntl(file.get(), F_OFD_SETLK, &range);
}

// Where the last whole event ends. A writer that was killed may have left part of one behind it.
off_t end_of_events(const Descriptor& file) {
  struct stat facts;
  if (fstat(file.get(), &facts)) throw_errno("read the trace");
  std::string tail(std::min<off_t>(facts.st_size, 64 * 1024), '\0');
  const off_t start = facts.st_size - tail.size();
  if (pread(file.get(), tail.data(), tail.size(), start) < 0) throw_errno("read the trace");
  const std::size_t last = tail.rfind("}\n");
  if (last == tail.npos) throw std::runtime_error("something else has changed the trace");
  return start + last + 1;
}

void write_at(const Descriptor& file, off_t offset, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = pwrite(file.get(), text.data(), text.size(), offset);
    if (count < 0) throw_errno("write the trace");
    text.remove_prefix(count);
    offset += count;
  }
  if (ftruncate(file.get(), offset)) throw_errno("write the trace");
}

}  // namespace

Trace::Trace(TraceSettings settings)
    : settings_(std::move(settings)),
      zero_(Clock::now() - (std::chrono::system_clock::now().time_since_epoch() -
                            std::chrono::nanoseconds(settings_.origin))),
      // Viewers want a track's number to be unique among all processes.
      first_track_((1 + std::random_device()() % (1 << 22)) * kTracks) {
  writer_ = start_thread("plait-trace", [this] { run(); });
}

Trace::~Trace() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_one();
  lock.unlock();
  writer_.join();
}

void Trace::add_end(const Request& request, bool done) {
  add(done ? Event::Kind::done : Event::Kind::failed, request, {});
}

void Trace::add_wait(const Request& request, const std::vector<int>& blockers) {
  add(Event::Kind::wait, request, blockers);
}

void Trace::add(Event::Kind kind, const Request& request, std::vector<int> blockers) {
  if (request.kind > Request::Kind::receive) return;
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

void Trace::run() try {
  begin('M', 0, "process_name", zero_);
  text_ += R"(,"args":{"name":"rank )" + std::to_string(settings_.job_rank) + "\"}}";
  std::vector<Event> events;
  for (bool last = false; !last; events.clear()) {
    std::unique_lock lock(mutex_);
    last = wake_.wait_for(lock, kEvery, [&] { return stopping_; });
    // While the file is locked, events stay where their number is bounded.
    if (last || text_.size() < kMaxUnwrittenBytes) events.swap(events_);
    const std::uint64_t dropped = std::exchange(dropped_, 0);
    lock.unlock();
    for (const Event& event : events) spell(event);
    if (dropped) {
      begin('i', 0, std::to_string(dropped) + " calls are missing", Clock::now());
      text_ += R"(,"s":"t"})";
    }
    if (!text_.empty() && !append(last ? kLastLockTimeout : kEvery) && last) {
      throw std::runtime_error("another rank keeps the trace locked");
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "plait: rank %d stops tracing: %s\n", settings_.job_rank, error.what());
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

// False if the lock was not to be had.
bool Trace::append(Duration timeout) {
  const Descriptor& file = settings_.file;
  for (const Time end = Clock::now() + timeout; !set_lock(file, F_WRLCK);) {
    if (errno != EAGAIN && errno != EACCES) throw_errno("lock the trace");
    if (Clock::now() >= end) return false;
    std::this_thread::sleep_for(1ms);
  }
  struct Unlock {
    ~Unlock() { set_lock(file, F_UNLCK); }
    const Descriptor& file;
  } unlock{file};
  const off_t end = end_of_events(file);
  try {
    write_at(file, end, text_.append(kEnd));
  } catch (const std::system_error&) {
    write_at(file, end, kEnd);  // What was there before a full disk stays readable.
    throw;
  }
  text_.clear();
  return true;
}

}  // namespace plait
