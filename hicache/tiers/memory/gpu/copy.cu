// Executes a copy plan (plans.py) on the GPU. Either side may be device memory or page-locked host memory.
//
// A warp copies one segment of one page at a time, and warps share nothing. The tests also build this file
// for the host, so it includes no header.

using Int = long long;

struct Segment {
  Int target, target_stride, target_column, source, source_stride, source_column, bytes;
};

constexpr int kLanes = 32;
// Loads that a thread starts before its first store. PCIe is slow to answer, so few SMs need many in flight.
constexpr int kDepth = 4;

// Streaming loads and stores, so that the model keeps the L2 cache.
template <class Word>
__device__ __forceinline__ void copy_words(char* target, const char* source, int bytes, int lane) {
  const int count = bytes / sizeof(Word);
  for (int first = lane; first < count; first += kLanes * kDepth) {
    Word words[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int at = first + i * kLanes;
      if (source && at < count) words[i] = __ldcs(reinterpret_cast<const Word*>(source) + at);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int at = first + i * kLanes;
      if (at < count) __stcs(reinterpret_cast<Word*>(target) + at, words[i]);
    }
  }
  const int rest = count * sizeof(Word) + lane;
  if (rest < bytes) target[rest] = source ? source[rest] : 0;
}

extern "C" __global__ void __launch_bounds__(1024)
    copy_plan(const Segment* segments, Int segment_count, const Int* index, Int columns, Int pages) {
  const int lane = threadIdx.x % kLanes;
  const Int warps = Int(gridDim.x) * blockDim.x / kLanes;
  const Int warp = (Int(blockIdx.x) * blockDim.x + threadIdx.x) / kLanes;
  for (Int piece = warp; piece < segment_count * pages; piece += warps) {
    const Segment& segment = segments[piece % segment_count];
    const Int* blocks = index + piece / segment_count * columns;
    const Int to = segment.target + blocks[segment.target_column] * segment.target_stride;
    const Int from = segment.source + blocks[segment.source_column] * segment.source_stride;
    char* target = reinterpret_cast<char*>(to);
    const char* source = reinterpret_cast<const char*>(from);
    const int bytes = segment.bytes;
    const int low_bits = (to | from) & 15;
    if (low_bits == 0) {
      copy_words<uint4>(target, source, bytes, lane);
    } else if (low_bits % 8 == 0) {
      copy_words<unsigned long long>(target, source, bytes, lane);
    } else if (low_bits % 4 == 0) {
      copy_words<unsigned int>(target, source, bytes, lane);
    } else if (low_bits % 2 == 0) {
      copy_words<unsigned short>(target, source, bytes, lane);
    } else {
      copy_words<unsigned char>(target, source, bytes, lane);
    }
  }
}
