#include "tests/long/sanitizers/calls.h"

#include <cstring>

namespace plait::testing {

namespace {

constexpr std::size_t kWord = sizeof(std::uint32_t);
constexpr Name kName("exercise");

std::uint32_t value(unsigned seed, int rank, int block, std::size_t index) {
  return (index + 1) * (2 * (seed * 64 + rank * 8 + block) + 1) * 0x9e3779b1u;
}

// ThreadSanitizer does not see accesses of more than 16 bytes, as the real kernels make.
void add_words(const Operands& operands) {
  for (std::size_t at = 0; at < operands.bytes; at += kWord) {
    std::uint32_t total = 0, word;
    for (const std::byte* source : std::span(operands.sources, operands.source_count)) {
      std::memcpy(&word, source + at, kWord);
      total += word;
    }
    for (std::byte* target : std::span(operands.targets, operands.target_count)) {
      std::memcpy(target + at, &total, kWord);
    }
  }
}

void blank(const Words& words) {
  for (std::size_t index = 0; index < words.count; ++index) words[index] = 0;
}

}  // namespace

Words::Words(std::size_t count, Heap* heap, std::size_t stride)
    : count(count),
      heap_(heap),
      stride_(stride),
      data_(heap ? reinterpret_cast<std::uint32_t*>(heap->allocate(count * stride * kWord))
                 : new std::uint32_t[count * stride]()) {}

Words::~Words() { heap_ ? heap_->free(reinterpret_cast<std::byte*>(data_)) : delete[] data_; }

void Words::view(Array& array, std::size_t first, std::size_t count) const {
  const std::int64_t shape = count, stride = stride_ * kWord;
  array.assign(reinterpret_cast<std::byte*>(data_ + first * stride_), kWord, {&shape, 1}, &stride);
  if (heap_ && array.flat) array.shared = heap_->offset_of(array.data, array.bytes);
}

Collective::Collective(const Exercise& exercise, int rank, std::size_t words, unsigned seed,
                       Storage storage)
    : exercise_(exercise),
      words_(words),
      seed_(seed),
      in_place_(storage.in_place && exercise.plan.overlay && exercise.inputs.size() == 1),
      input_(in_place_ ? 0 : exercise.inputs.size() * words, storage.heap, storage.stride),
      output_(exercise.outputs.size() * words, storage.heap, storage.stride) {
  const Words& input = in_place_ ? output_ : input_;
  const std::size_t first = in_place_ ? exercise.plan.overlay->second * words : 0;
  std::size_t next = first;
  for (int block : exercise.inputs) {
    for (std::size_t index = 0; index < words; ++index) {
      input[next++] = value(seed, rank, block, index);
    }
  }
  input.view(request.input, first, next - first);
  output_.view(request.output, 0, output_.count);
  request.blocks.longest = words * kWord;
  request.kernel = add_words;
  request.call.digest = mix(exercise.plan.digest, words);
  request.call.name = &kName;
  request.call.plan = &exercise.plan;
}

bool Collective::is_right() const {
  for (std::size_t position = 0; position < exercise_.outputs.size(); ++position) {
    std::uint32_t step = 0;  // Values are multiples of the first.
    for (int rank : exercise_.contributors[position]) {
      step += value(seed_, rank, exercise_.outputs[position], 0);
    }
    for (std::uint32_t index = 0; index < words_; ++index) {
      if (output_[position * words_ + index] != (index + 1) * step) return false;
    }
  }
  return true;
}

void Collective::overwrite() {
  blank(input_);
  blank(output_);
}

Message::Message(Request::Kind kind, int peer, std::uint32_t tag, std::size_t words,
                 std::size_t stride)
    : words_(words, nullptr, stride) {
  const bool sends = kind == Request::Kind::send;
  for (std::size_t index = 0; sends && index < words; ++index) {
    words_[index] = value(tag, 0, 0, index);
  }
  words_.view(sends ? request.input : request.output, 0, words);
  request.kind = kind;
  request.peer = peer;
  request.tag = tag;
  request.call.name = &kName;
  request.call.type = &element_type(DataType::uint32);
}

bool Message::is_right() const {
  for (std::size_t index = 0; index < words_.count; ++index) {
    if (words_[index] != value(request.tag, 0, 0, index)) return false;
  }
  return true;
}

void Message::overwrite() { blank(words_); }

}  // namespace plait::testing
