#include "system/limits.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "system/process.h"

namespace plait {

namespace {

std::uint64_t soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit;
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  return limit.rlim_cur;
}

}  // namespace

std::uint64_t file_size_limit() { return soft_limit(RLIMIT_FSIZE); }

std::uint64_t address_space_limit() { return soft_limit(RLIMIT_AS); }

std::uint64_t address_space_left() {
  const std::uint64_t limit = address_space_limit();
  if (limit == kUnlimited) return limit;
  const Descriptor statm(open("/proc/self/statm", O_RDONLY | O_CLOEXEC));
  char text[32] = {};  // It starts with the number of pages that are mapped.
  if (!statm || read(statm.get(), text, sizeof text - 1) <= 0) return 0;
  return limit - std::min<std::uint64_t>(limit, std::strtoull(text, nullptr, 10) * getpagesize());
}

}  // namespace plait
