// Runs kernels for the tests. Without arguments it prints the instruction set that `find_kernel`
// serves, then every usable one. Given a set's name, or "best", it answers requests on its standard
// input; driver.py is the other end.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string_view>
#include <vector>

#include "kernels/instruction_sets.h"
#include "kernels/reduce.h"

namespace {

// Each request starts with one of these.
enum class Kind : std::int64_t { reduction, conversion };

// Followed by a gap for each buffer, the buffer numbers of the sources and of the targets, and the
// buffers' contents. The reply is one byte, 1 if the kernel exists, and the contents afterwards.
struct Request {
  std::int64_t type, op, divisor, odd_mode, bytes, buffers, sources, targets;
};

// Followed by a size and a gap for each buffer, the buffer numbers of the sources, whether each is
// quantized, and the buffers' contents. An absent target is -1. The reply is the codec's three
// sizes as bytes, zero if there is no codec, and the contents afterwards.
struct ConversionRequest {
  std::int64_t type, precision, divisor, odd_mode, elements, buffers, sources;
  std::int64_t quantized_target, plain_target;
};

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  std::exit(1);
}

void receive(void* into, std::size_t bytes) {
  require(std::fread(into, 1, bytes, stdin) == bytes, "the request ended early");
}

std::vector<std::int64_t> receive_numbers(std::size_t count) {
  std::vector<std::int64_t> numbers(count);
  for (std::int64_t& number : numbers) receive(&number, sizeof number);
  return numbers;
}

// Bytes between two inaccessible pages. They start `gap` bytes after the first page or, if `gap` is
// negative, end right at the second. A stray read there faults; a stray write nearby leaves a mark.
class Buffer {
 public:
  Buffer(std::size_t bytes, std::int64_t gap) : bytes_(bytes) {
    room_ = (bytes + std::max<std::int64_t>(gap, 0)) / page_ * page_ + page_;
    void* mapping = mmap(nullptr, room_ + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping != MAP_FAILED, "mmap failed");
    start_ = static_cast<std::byte*>(mapping) + page_;
    require(mprotect(start_, room_, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
    std::fill_n(start_, room_, kGuard);
    data_ = gap < 0 ? start_ + room_ - bytes : start_ + gap;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { munmap(start_ - page_, room_ + 2 * page_); }

  std::byte* data() const { return data_; }
  std::size_t size() const { return bytes_; }

  bool guards_intact() const {
    const auto intact = [](std::byte byte) { return byte == kGuard; };
    return std::all_of(start_, data_, intact) &&
           std::all_of(data_ + bytes_, start_ + room_, intact);
  }

 private:
  static constexpr std::byte kGuard{0xa5};
  const std::size_t page_ = sysconf(_SC_PAGESIZE);
  std::size_t bytes_, room_;
  std::byte *start_, *data_;
};

// The bits that turn the usual mode into an odd one, which flushes subnormals, rounds toward zero
// and, on x86-64, traps on every exception.
#if defined(__x86_64__)
// MXCSR is the low half, and the x87's control word the high half.
constexpr unsigned kOddMode = 0x0c3f'ffc0;
unsigned mode() {
  std::uint16_t x87;
  asm volatile("fnstcw %0" : "=m"(x87));
  return unsigned{x87} << 16 | (__builtin_ia32_stmxcsr() & ~0x3fu);
}
void set_mode(unsigned bits) {
  const std::uint16_t x87 = bits >> 16;
  // Status flags from earlier requests must go. `fwait` springs any trap that a kernel left armed.
  asm volatile("fwait; fnclex; fldcw %0" : : "m"(x87));
  __builtin_ia32_ldmxcsr(bits & 0xffff);
}
#elif defined(__aarch64__)
constexpr unsigned kOddMode = 0x1c00000;
unsigned mode() {
  std::uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_mode(unsigned bits) { asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{bits})); }
#else
constexpr unsigned kOddMode = 0;
unsigned mode() { return 0; }
void set_mode(unsigned) {}
#endif

template <class Arguments>
void call(void (*kernel)(const Arguments&), const Arguments& arguments, bool odd_mode) {
  const unsigned usual = mode();
  const unsigned callers = odd_mode ? usual ^ kOddMode : usual;
  set_mode(callers);
  kernel(arguments);
  require(mode() == callers, "the kernel changed its caller's floating-point mode");
  set_mode(usual);
}

void send(const std::deque<Buffer>& buffers) {
  for (const Buffer& buffer : buffers) {
    require(buffer.guards_intact(), "the kernel wrote outside a buffer");
    std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
  std::fflush(stdout);
}

void answer(const Request& request, plait::Kernel kernel) {
  const std::size_t bytes = request.bytes;
  std::deque<Buffer> buffers;
  for (std::int64_t gap : receive_numbers(request.buffers)) buffers.emplace_back(bytes, gap);
  const auto receive_pointers = [&](std::size_t count) {
    std::vector<std::byte*> pointers;
    for (std::int64_t number : receive_numbers(count))
      pointers.push_back(buffers.at(number).data());
    return pointers;
  };
  const auto sources = receive_pointers(request.sources);
  const auto targets = receive_pointers(request.targets);
  for (const Buffer& buffer : buffers) receive(buffer.data(), bytes);

  if (kernel) {
    const auto divisor = static_cast<std::uint32_t>(request.divisor);
    call(kernel, {sources.data(), sources.size(), targets.data(), targets.size(), bytes, divisor},
         request.odd_mode);
  }

  std::fputc(kernel != nullptr, stdout);
  send(buffers);
}

void answer(const ConversionRequest& request, const plait::Codec* codec) {
  std::deque<Buffer> buffers;
  for (std::int64_t i = 0; i < request.buffers; ++i) {
    const auto size_and_gap = receive_numbers(2);
    buffers.emplace_back(size_and_gap[0], size_and_gap[1]);
  }
  const auto pointer = [&](std::int64_t number) {
    return number < 0 ? nullptr : buffers.at(number).data();
  };
  std::vector<const std::byte*> sources;
  for (std::int64_t number : receive_numbers(request.sources)) sources.push_back(pointer(number));
  const auto flags = receive_numbers(request.sources);
  const std::vector<std::uint8_t> is_quantized(flags.begin(), flags.end());
  for (const Buffer& buffer : buffers) receive(buffer.data(), buffer.size());

  if (codec) {
    call(codec->convert,
         {sources.data(), is_quantized.data(), sources.size(), pointer(request.quantized_target),
          pointer(request.plain_target), static_cast<std::size_t>(request.elements),
          static_cast<std::uint32_t>(request.divisor)},
         request.odd_mode);
  }

  const plait::Codec sizes = codec ? *codec : plait::Codec{};
  for (int size : {sizes.plain_bytes, sizes.code_bytes, sizes.scale_bytes})
    std::fputc(size, stdout);
  send(buffers);
}

// What a request with one source runs.
plait::Copier copier;
void copy(const plait::Operands& operands) {
  copier(operands.targets[0], operands.sources[0], operands.bytes);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::puts(plait::instruction_set());
    for (const plait::InstructionSet& set : plait::instruction_sets()) {
      if (set.usable) std::puts(set.name);
    }
    return 0;
  }

  const std::string_view name = argv[1];
  const plait::InstructionSet* chosen = nullptr;
  for (const plait::InstructionSet& set : plait::instruction_sets()) {
    if (set.usable && set.name == name) chosen = &set;
  }
  require(chosen || name == "best", "this CPU cannot run that instruction set");
  copier = chosen ? chosen->copy : plait::find_copier();

  for (Kind kind; std::fread(&kind, sizeof kind, 1, stdin) == 1;) {
    if (kind == Kind::conversion) {
      ConversionRequest request;
      receive(&request, sizeof request);
      const auto select = chosen ? chosen->select_codec : plait::find_codec;
      answer(request, select(static_cast<plait::DataType>(request.type),
                             static_cast<plait::Precision>(request.precision)));
      continue;
    }
    Request request;
    receive(&request, sizeof request);
    const auto type = static_cast<plait::DataType>(request.type);
    const auto op = static_cast<plait::Operator>(request.op);
    const auto kernel =
        chosen ? plait::find_kernel(*chosen, type, op) : plait::find_kernel(type, op);
    answer(request, request.sources == 1 ? copy : kernel);
  }
}
