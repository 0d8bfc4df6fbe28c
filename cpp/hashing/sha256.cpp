#include "hashing/sha256.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace hicache {
namespace {

using State = std::array<uint32_t, 8>;

// The constants of FIPS 180-4: the fractions of the first primes' square roots and cube roots.
constexpr State kInitial{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
alignas(16) constexpr uint32_t kRound[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress_portable(State& state, const uint8_t* block, size_t count) {
  using std::rotr;
  for (; count; count--, block += 64) {
    uint32_t w[64];
    for (int i = 0; i < 16; i++) {
      const uint8_t* word = block + 4 * i;
      w[i] = uint32_t{word[0]} << 24 | word[1] << 16 | word[2] << 8 | word[3];
    }
    for (int i = 16; i < 64; i++) {
      const uint32_t far = w[i - 15], near = w[i - 2];
      w[i] = w[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + w[i - 7] +
             (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
    }
    State mixed = state;
    for (int i = 0; i < 64; i++) {
      const auto [a, b, c, d, e, f, g, h] = mixed;
      const uint32_t first =
          h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRound[i] + w[i];
      const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      mixed = {first + second, a, b, c, d + first, e, f, g};
    }
    for (int i = 0; i < 8; i++) state[i] += mixed[i];
  }
}

#ifdef __x86_64__
// The instructions keep the state in two registers, as ABEF and CDGH, and take four words at a time.
[[gnu::target("sha,sse4.1")]] void compress_in_hardware(State& state, const uint8_t* block, size_t count) {
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  __m128i abef = _mm_set_epi32(state[0], state[1], state[4], state[5]);
  __m128i cdgh = _mm_set_epi32(state[2], state[3], state[6], state[7]);
  for (; count; count--, block += 64) {
    const __m128i abef_before = abef, cdgh_before = cdgh;
    __m128i recent[4];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      __m128i& words = recent[i % 4];
      if (i < 4) {
        words = _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block) + i), big_endian);
      } else {
        const __m128i previous = recent[(i + 3) % 4];
        words = _mm_sha256msg1_epu32(words, recent[(i + 1) % 4]);
        words = _mm_add_epi32(words, _mm_alignr_epi8(previous, recent[(i + 2) % 4], 4));
        words = _mm_sha256msg2_epu32(words, previous);
      }
      const __m128i keyed =
          _mm_add_epi32(words, _mm_load_si128(reinterpret_cast<const __m128i*>(kRound) + i));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, keyed);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_unpackhi_epi64(keyed, keyed));
    }
    abef = _mm_add_epi32(abef, abef_before);
    cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  uint32_t feba[4], hgdc[4];
  std::memcpy(feba, &abef, sizeof feba);
  std::memcpy(hgdc, &cdgh, sizeof hgdc);
  state = {feba[3], feba[2], hgdc[3], hgdc[2], feba[1], feba[0], hgdc[1], hgdc[0]};
}

const auto kFastest = [] {
  unsigned eax, ebx, ecx, edx;
  const bool has_sha = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
  return has_sha ? compress_in_hardware : compress_portable;
}();
#else
const auto kFastest = compress_portable;
#endif

void put_big_endian(uint8_t* target, uint64_t value, int bytes) {
  for (int i = 0; i < bytes; i++) target[i] = value >> 8 * (bytes - 1 - i);
}

}  // namespace

Sha256::Sha256(bool portable) : compress_(portable ? compress_portable : kFastest), state_(kInitial) {}

Sha256& Sha256::add(const void* data, size_t bytes) {
  const auto* next = static_cast<const uint8_t*>(data);
  while (bytes) {
    const size_t filled = total_bytes_ % kBlockBytes;
    const size_t taken = std::min(bytes, kBlockBytes - filled);
    std::memcpy(&pending_[filled], next, taken);
    if (filled + taken == kBlockBytes) compress_(state_, pending_.data(), 1);
    next += taken;
    bytes -= taken;
    total_bytes_ += taken;
  }
  return *this;
}

void Sha256::finish(void* digest) {
  // The padding is a one bit, zeros, and the length in bits as the last 8 bytes of a block.
  const size_t filled = total_bytes_ % kBlockBytes;
  const size_t blocks = filled + 9 > kBlockBytes ? 2 : 1;
  const size_t length_at = blocks * kBlockBytes - 8;
  pending_[filled] = 0x80;
  std::memset(&pending_[filled + 1], 0, length_at - filled - 1);
  put_big_endian(&pending_[length_at], 8 * total_bytes_, 8);
  compress_(state_, pending_.data(), blocks);
  for (int i = 0; i < 8; i++) put_big_endian(static_cast<uint8_t*>(digest) + 4 * i, state_[i], 4);
}

}  // namespace hicache
