// CRC-32C (Castagnoli), as in iSCSI. Passing an earlier result as `crc` continues it; a new sum starts at 0.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hicache {

// Uses the CPU's instruction where there is one.
uint32_t crc32c(uint32_t crc, const void* data, size_t bytes);
uint32_t crc32c_portable(uint32_t crc, const void* data, size_t bytes);

// The sum of two runs of bytes, from the sum of each. The second began at 0.
uint32_t crc32c_join(uint32_t first, uint32_t second, size_t second_bytes);

// Both copy the bytes that they sum. A stream writes past the CPU's cache, which spares reading the target
// first. Other threads are sure to see it only after `end_streams`.
uint32_t crc32c_copy(uint32_t crc, void* target, const void* source, size_t bytes);
uint32_t crc32c_stream(uint32_t crc, void* target, const void* source, size_t bytes);
void end_streams();

}  // namespace hicache
