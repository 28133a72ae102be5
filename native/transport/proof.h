// Shows that a rank knows its communicator's key, without giving the key away.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace plait {

using Key = std::array<std::uint64_t, 2>;

// SipHash-2-4 of one word.
constexpr std::uint64_t prove(const Key& key, std::uint64_t claim) {
  std::uint64_t a = key[0] ^ 0x736f6d6570736575, b = key[1] ^ 0x646f72616e646f6d;
  std::uint64_t c = key[0] ^ 0x6c7967656e657261, d = key[1] ^ 0x7465646279746573;
  const auto stir = [&](int rounds) {
    while (rounds--) {
      a += b, b = std::rotl(b, 13) ^ a, a = std::rotl(a, 32);
      c += d, d = std::rotl(d, 16) ^ c;
      a += d, d = std::rotl(d, 21) ^ a;
      c += b, b = std::rotl(b, 17) ^ c, c = std::rotl(c, 32);
    }
  };
  for (std::uint64_t word : {claim, std::uint64_t{sizeof claim} << 56}) {
    d ^= word;
    stir(2);
    a ^= word;
  }
  c ^= 0xff;
  stir(4);
  return a ^ b ^ c ^ d;
}

// The published test vector for eight bytes.
static_assert(prove({0x0706050403020100, 0x0f0e0d0c0b0a0908}, 0x0706050403020100) ==
              0x93f5f5799a932462);

}  // namespace plait
