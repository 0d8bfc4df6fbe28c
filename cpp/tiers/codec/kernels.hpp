// The loops that touch every value of a block. Each set of them gives the same bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace hicache::codec {

// Bits are packed for this many values at a time, into words in which the first value has the lowest bit.
constexpr size_t kGroupValues = 32;
constexpr size_t kWordBytes = 4;
// A list of exponents may be read and written this far past its end.
constexpr size_t kSlackBytes = 2 * kGroupValues;

constexpr size_t groups_of(size_t values) { return (values + kGroupValues - 1) / kGroupValues; }
// The bits of a group's word that stand for values, if so many are left from its start.
constexpr uint32_t live_bits(size_t left) { return left >= kGroupValues ? ~0u : (1u << left) - 1; }

// The three exponents that a level has the codes 1, 2 and 3 for. The code 0 passes a value on.
using Level = std::array<uint8_t, 3>;

struct Kernels {
  // Parts floats of 1, 2 or 4 bytes into the byte that begins with the exponent, and the other bytes.
  void (*split)(const uint8_t* values, size_t count, size_t value_bytes, uint8_t* exponents, uint8_t* rest);
  void (*join)(const uint8_t* exponents, const uint8_t* rest, size_t count, size_t value_bytes,
               uint8_t* values);

  // Moves the lowest `bits` of each byte out into a word for each, group by group. `count` is whole groups.
  void (*take_bits)(uint8_t* exponents, size_t count, size_t bits, uint8_t* words);
  void (*put_bits)(const uint8_t* words, size_t count, size_t bits, uint8_t* exponents);

  // Writes two words of codes for each group, and lists the exponents that it passes on. Returns how many.
  size_t (*sift)(const uint8_t* exponents, size_t count, Level level, uint8_t* words, uint8_t* passed);
  // How many exponents those words pass on.
  size_t (*count_passed)(const uint8_t* words, size_t count);
  void (*merge)(const uint8_t* words, size_t count, Level level, const uint8_t* passed, uint8_t* exponents);
};

const Kernels& portable_kernels();
// Uses AVX2 where there is that.
const Kernels& fastest_kernels();

}  // namespace hicache::codec
