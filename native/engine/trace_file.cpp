#include "engine/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "engine/trace.h"

namespace plait {

namespace {

constexpr Duration kEvery = 100ms;

// A rank may be frozen while it holds the lock. That must not keep another from closing.
constexpr Duration kLastLockTimeout = 2s;

constexpr std::size_t kMaxUnwrittenBytes = 256 << 10;

// Every event is a line of its own, and the file ends like this.
constexpr std::string_view kEnd = "\n]\n";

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

TraceFile::TraceFile(Descriptor file, int job_rank)
    : file_(std::move(file)),
      job_rank_(job_rank),
      writer_(start_thread("plait-trace", [this] { run(); })) {}

TraceFile::~TraceFile() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_one();
  lock.unlock();
  writer_.join();
}

void TraceFile::add(Trace& trace) {
  std::lock_guard lock(mutex_);
  traces_.push_back(&trace);
}

void TraceFile::remove(Trace& trace) {
  std::lock_guard lock(mutex_);
  std::erase(traces_, &trace);
  if (!stopping_) last_words_ += trace.take_text();
}

void TraceFile::run() try {
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    last = wake_.wait_for(lock, kEvery, [&] { return stopping_; });
    text_ += std::exchange(last_words_, {});
    // While the file is locked, events stay where their number is bounded.
    if (text_.size() < kMaxUnwrittenBytes) {
      for (Trace* trace : traces_) text_ += trace->take_text();
    }
    lock.unlock();
    if (!text_.empty() && !append(last ? kLastLockTimeout : kEvery) && last) {
      throw std::runtime_error("another rank keeps the trace locked");
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "plait: rank %d stops tracing: %s\n", job_rank_, error.what());
  std::lock_guard lock(mutex_);
  stopping_ = true;
}

// False if the lock was not to be had.
bool TraceFile::append(Duration timeout) {
  const Descriptor& file = file_;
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
