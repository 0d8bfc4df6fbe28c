#include "crc32c.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define CRC_AVAILABLE __builtin_cpu_supports("sse4.2")
#elif defined(__ARM_FEATURE_CRC32) && defined(__AARCH64EL__)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD __crc32cd
#define CRC_AVAILABLE true
#endif

namespace hicache {
namespace {

using Table = std::array<uint32_t, 256>;

// kTables[n][b] is the state that byte b leaves after n more zero bytes.
constexpr auto kTables = [] {
  std::array<Table, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t state = byte;
    for (Table& table : tables) {
      for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? 0x82F63B78 : 0);
      table[byte] = state;
    }
  }
  return tables;
}();

uint32_t advance(uint32_t state, const uint8_t* data, size_t bytes) {
  for (; bytes >= 8; data += 8, bytes -= 8) {
    uint32_t next = 0;
    for (int i = 0; i < 8; ++i) next ^= kTables[7 - i][data[i] ^ (i < 4 ? (state >> 8 * i) & 255 : 0)];
    state = next;
  }
  for (; bytes; --bytes) state = (state >> 8) ^ kTables[0][(state ^ *data++) & 255];
  return state;
}

#ifdef CRC_WORD
// The instruction takes three cycles and can start every cycle, so three lanes run side by side.
// The sum is linear: a lane's state joins the next one's once it has been moved past a lane of zeros.
constexpr size_t kLaneBytes = 672;  // Three lanes fit a span of 2 KiB.

const auto kPastLane = [] {
  std::array<Table, 4> tables;
  const uint8_t zeros[kLaneBytes] = {};
  for (int i = 0; i < 4; ++i)
    for (uint32_t byte = 0; byte < 256; ++byte) tables[i][byte] = advance(byte << 8 * i, zeros, kLaneBytes);
  return tables;
}();

uint32_t past_lane(uint32_t state) {
  return kPastLane[0][state & 255] ^ kPastLane[1][(state >> 8) & 255] ^ kPastLane[2][(state >> 16) & 255] ^
         kPastLane[3][state >> 24];
}

uint64_t word(const uint8_t* data) {
  uint64_t value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

CRC_TARGET uint32_t advance_in_hardware(uint32_t state, const uint8_t* data, size_t bytes) {
  for (; bytes >= 3 * kLaneBytes; data += 3 * kLaneBytes, bytes -= 3 * kLaneBytes) {
    uint64_t a = state, b = 0, c = 0;
    for (size_t i = 0; i < kLaneBytes; i += 8) {
      a = CRC_WORD(a, word(data + i));
      b = CRC_WORD(b, word(data + kLaneBytes + i));
      c = CRC_WORD(c, word(data + 2 * kLaneBytes + i));
    }
    state = past_lane(past_lane(a) ^ b) ^ c;
  }
  for (; bytes >= 8; data += 8, bytes -= 8) state = CRC_WORD(state, word(data));
  return advance(state, data, bytes);
}
#endif

}  // namespace

uint32_t crc32c_portable(uint32_t crc, const void* data, size_t bytes) {
  return ~advance(~crc, static_cast<const uint8_t*>(data), bytes);
}

uint32_t crc32c(uint32_t crc, const void* data, size_t bytes) {
#ifdef CRC_WORD
  if (CRC_AVAILABLE) return ~advance_in_hardware(~crc, static_cast<const uint8_t*>(data), bytes);
#endif
  return crc32c_portable(crc, data, bytes);
}

}  // namespace hicache
